"""The grammar of the values of a JSON schema, in any `ObjectSyntax`.

Structure is compiled here, and the keywords of numbers and JSON strings by llguidance. A keyword that no
grammar can enforce is left to the validation of the complete output.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from .formats import JSON, ObjectSyntax
from .lark import ANY_TEXT, MAX_SET_SIZE, GrammarBuilder, build_list, quote, repeat
from .schemas import MAX_DEPTH, NUMBER_KEYWORDS, Schema, Variant, get_json_type

MAX_PROPERTY_COUNT = 1000
_JSON_CHARACTER = r'/[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u([0-9a-ceA-CEfF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}/'
_PYTHON_CHARACTER = r"/[^'\\\n\r]|\\['\\nrt]|\\(x|u[0-9a-cef][0-9a-f]|U000[1-9a-f][0-9a-f]{2})[0-9a-f]{2}/"
_TAG_KEY_CHARACTER, _BARE_KEY_CHARACTER = r'/[^\n<>"]/', r"""/[^\s:=,(){}\[\]"']/"""
_PYTHON_ESCAPES = str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"})
# For strings that are not in JSON's quotes, whose `format` llguidance does not enforce.
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_UUID = "-".join(f"[0-9a-fA-F]{{{count}}}" for count in (8, 4, 4, 4, 12))
_FORMAT_PATTERNS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}[Tt]{_TIME}", "uuid": _UUID}
# The optional space also ends each run of forced bytes, which llguidance computes at every step.
_COMMA, _COLON = "/, ?/", "/: ?/"


class SchemaGrammar:
    def __init__(self, builder: GrammarBuilder, schema: Schema, is_answer: bool) -> None:
        """An answer is strict JSON with its keys in the schema's order. Arguments may be in any order."""
        self._builder, self._schema, self._is_answer = builder, schema, is_answer
        self._rule_names: dict[Any, str | None] = {}
        self._scalars: dict[str, str | None] = {}
        self._depth = 0

    def build_root(self, syntax: ObjectSyntax = JSON) -> str:
        schema = self._schema
        try:
            with schema.budget:
                if self._is_answer:
                    expression = self._build_value([schema.root], JSON)
                else:
                    objects = [v for v in schema.variants if "object" in v.types and v.enum is None]
                    constants = [value for v in schema.variants for value in v.enum or ()]
                    objects += [
                        self._describe_constant(value) for value in constants if isinstance(value, dict)
                    ]
                    expression = self._build_choice([self._build_object(v, syntax, True) for v in objects])
        except RecursionError as error:
            raise schema.refuse("its values and subschemas are nested too deeply") from error
        if expression is None:
            raise schema.refuse("no value satisfies it")
        return expression

    def _build_choice(self, expressions: Sequence[str | None]) -> str | None:
        return (
            self._builder.add_rule(" | ".join(choices))
            if (choices := [*dict.fromkeys(filter(None, expressions))])
            else None
        )

    def _build_value(
        self, schemas: Sequence[Any], syntax: ObjectSyntax, skips_strings: bool = False
    ) -> str | None:
        """None if no value satisfies all of `schemas`."""
        key = (frozenset(id(schema) for schema in schemas if schema not in (True, {})), syntax, skips_strings)
        if key not in self._rule_names:
            if self._depth >= MAX_DEPTH:
                raise self._schema.refuse(f"its values are nested more than {MAX_DEPTH} levels deep")
            name = self._rule_names[key] = self._builder.reserve_name()  # the schema may be recursive
            self._depth += 1
            variants = self._schema.expand(schemas)
            choices = [choice for v in variants for choice in self._build_types(v, syntax, skips_strings)]
            self._depth -= 1
            expression = " | ".join(dict.fromkeys(filter(None, choices)))
            self._builder.define_rule(name, expression or r"/[^\s\S]/")
            self._rule_names[key] = name if expression else None
        return self._rule_names[key]

    def _build_types(
        self, variant: Variant, syntax: ObjectSyntax, skips_strings: bool
    ) -> Iterator[str | None]:
        self._schema.budget.check()
        types = variant.types - ({"string"} if skips_strings else set())
        if "string" in types:
            yield self._build_string(variant, syntax)
        if variant.enum is not None:
            values = [
                value for value in self._filter_enum(variant) if get_json_type(value) in types - {"string"}
            ]
            for value in values:
                if isinstance(value, dict | list):
                    yield self._build_container(self._describe_constant(value), syntax)
            literals = [
                text for value in values if not isinstance(value, dict | list) for text in self._spell(value)
            ]
            yield self._build_literals(literals)
            return
        if types & {"number", "integer"}:
            yield self._build_scalar(variant, "number" if "number" in types else "integer", NUMBER_KEYWORDS)
        constants = [value for value in (True, False, None) if get_json_type(value) in types]
        yield self._build_literals([text for value in constants for text in self._spell(value)])
        if "object" in types:
            yield self._build_object(variant, syntax.nested_syntax)
        if "array" in types:
            yield self._build_array(variant, syntax.nested_syntax)

    def _spell(self, value: Any) -> list[str]:
        """Chat templates print some arguments as Python does, or always in single quotes."""
        quoted = f"'{value.translate(_PYTHON_ESCAPES)}'" if isinstance(value, str) else repr(value)
        return [json.dumps(value, ensure_ascii=False), *([] if self._is_answer else [repr(value), quoted])]

    def _build_literals(self, texts: Sequence[str]) -> str | None:
        return self._builder.add_terminal(" | ".join(map(quote, dict.fromkeys(texts)))) if texts else None

    def _filter_enum(self, variant: Variant) -> list[Any]:
        """The values that satisfy the keywords beside `enum`."""
        keywords = {"minLength", "maxLength", "pattern", "not", *NUMBER_KEYWORDS}
        rest = {"allOf": [{k: schema[k] for k in keywords & schema.keys()} for schema in variant.conjuncts]}
        return [
            v
            for v in variant.enum or ()
            if not any(rest["allOf"]) or not self._schema.find_violation(v, rest)
        ]

    def _describe_constant(self, value: Any) -> Variant:
        if isinstance(value, list):
            schema = {
                "prefixItems": [{"const": item} for item in value],
                "minItems": len(value),
                "items": False,
            }
        else:
            properties = {key: {"const": item} for key, item in value.items()}
            schema = {"properties": properties, "required": list(value), "additionalProperties": False}
        self._schema.generated_schemas.append(schema)
        return Variant((schema,))

    def _build_container(self, variant: Variant, syntax: ObjectSyntax) -> str | None:
        build = self._build_object if variant.get_all("properties") else self._build_array
        return build(variant, syntax.nested_syntax)

    def _build_scalar(self, variant: Variant, type_name: str, keywords: Sequence[str]) -> str | None:
        """With the keywords that llguidance can compile."""
        conjuncts = [{keyword: value} for keyword in keywords for value in variant.get_all(keyword)]
        while True:
            source = f"%json {json.dumps({'type': type_name} | ({'allOf': conjuncts} if conjuncts else {}))}"
            error = self._find_error(source) if conjuncts else ""
            if not error or "Unsatisfiable" in error:
                return None if error else self._builder.add_rule(source)
            conjuncts.pop()

    def _find_error(self, expression: str) -> str:
        self._schema.budget.check()
        if expression not in self._scalars:
            source = f"start: {expression}" if expression[0] == "%" else f"start: TEXT\nTEXT: {expression}"
            self._scalars[expression] = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(source))
        return self._scalars[expression] or ""

    def _build_string(self, variant: Variant, syntax: ObjectSyntax) -> str | None:
        builder = self._builder
        if len(syntax.quote) > 1:
            text = self._build_raw_string(variant, syntax.quote, ",:}\\]")
            return text and f"{builder.build_marker(syntax.quote)} {text}"
        if variant.enum is not None:
            values = [value for value in self._filter_enum(variant) if isinstance(value, str)]
            return self._build_literals([text for value in values for text in self._spell(value)])
        if variant.get_all("pattern") or variant.get_all("format"):
            keywords = ("maxLength",) * (variant.get_bounds("Length")[1] is not None)
            json_string = self._build_scalar(variant, "string", (*keywords, "minLength", "format", "pattern"))
            if syntax.quote != "'":
                return json_string
        else:
            text = self._constrain_text(variant, _JSON_CHARACTER)
            json_string = text and builder.add_terminal(f'"\\"" ({text}) "\\""')
        if self._is_answer or not json_string:
            return json_string
        text = self._constrain_text(variant, _PYTHON_CHARACTER)
        return self._build_choice([json_string, text and builder.add_terminal(f'"\'" ({text}) "\'"')])

    def _build_raw_string(self, variant: Variant, end: str, markup_characters: str) -> str | None:
        """Text without escapes, and `end`. As in the parser, `end` is text unless markup follows."""
        builder = self._builder
        if variant.enum is not None:
            plain_text, rest = builder.split_marker(end)
            texts = [value + plain_text for value in self._filter_enum(variant) if isinstance(value, str)]
            return f"{self._build_literals(texts)} {builder.build_marker(rest)}" if texts else None
        if _list_patterns(variant) or variant.get_bounds("Length") != (0, None):
            text = self._constrain_text(variant, "/(?s:.)/")
            return text and builder.build_text_until(end, text, is_lazy=True)
        segment = builder.add_rule(builder.build_text_until(end.strip()))
        continuation = rf"/\s{{0,8}}[^\s{markup_characters}]/"
        return f"{segment} ({continuation} {segment})* {builder.build_marker(end[len(end.rstrip()) :])}"

    def _constrain_text(self, variant: Variant, character: str) -> str | None:
        min_length, max_length = variant.get_bounds("Length")
        if max_length is not None and min_length > max_length:
            return None
        text = repeat(character, min_length, max_length)
        for pattern in _list_patterns(variant):
            if not self._find_error(candidate := f"{text} & {_convert_pattern(pattern)}"):
                text = candidate
        return text

    def _build_array(self, variant: Variant, syntax: ObjectSyntax) -> str | None:
        min_count, max_count = bounds = variant.get_bounds("Items")
        prefix_count = max(map(len, variant.get_all("prefixItems")), default=0)
        if prefix_count > MAX_PROPERTY_COUNT:
            raise self._schema.refuse(f"an array has more than {MAX_PROPERTY_COUNT:,} `prefixItems`")
        items = []
        for index in range(prefix_count + 1):
            is_allowed = max_count is None or index < max_count
            if not (item := is_allowed and self._build_value(variant.get_item_schemas(index), syntax)):
                max_count = index
                break
            items.append(item)
        if max_count is not None and min_count > max_count:
            return None
        variants = (
            self._schema.expand(variant.get_item_schemas(0)) if any(variant.get_all("uniqueItems")) else []
        )
        values = {repr(value): value for v in variants for value in v.enum or ()}
        if (
            not prefix_count
            and items
            and all(v.enum for v in variants)
            and min_count < len(values) <= MAX_SET_SIZE
        ):
            schemas = [[{"const": value}, *variant.get_item_schemas(0)] for value in values.values()]
            self._schema.generated_schemas += schemas
            elements = [element for schema in schemas if (element := self._build_value(schema, syntax))]
            return f'"[" {self._builder.build_subset(elements, 0, None, _COMMA, bounds)} "]"'
        expression = ""
        for index, item in reversed(list(enumerate(items))):
            if index == prefix_count:
                item = build_list(item, _COMMA, max(min_count - index, 1), max_count and max_count - index)
            optional = "" if index < min_count else "?"
            expression = self._builder.add_rule(f"({_COMMA if index else ''} {item} {expression}){optional}")
        return f'"[" {expression} "]"'

    def _build_object(self, variant: Variant, syntax: ObjectSyntax, is_root: bool = False) -> str | None:
        builder, required_keys, members = self._builder, variant.required_keys, {}
        if len(variant.keys) > MAX_PROPERTY_COUNT:
            raise self._schema.refuse(f"an object has more than {MAX_PROPERTY_COUNT:,} properties")
        for key in variant.keys:
            schemas = self._schema.get_property_schemas(variant, key)
            if member := self._build_member(self._build_keys([key], syntax), schemas, syntax):
                members[key] = member
        others = self._build_other_members(variant, syntax, is_root)
        min_count, max_count = bounds = variant.get_bounds("Properties")
        has_enough = required_keys.keys() <= members.keys() and (others or min_count <= len(members))
        if not has_enough or (max_count is not None and max_count < max(min_count, len(required_keys))):
            return None
        separator = _COMMA if syntax.separator else ""
        if not members or max_count == 0:
            body = build_list(others, separator, min_count, max_count) if others else ""
        elif required_keys and (self._is_answer or len(members) > MAX_SET_SIZE):
            body, has_required = "", False
            for key, member in members.items():
                part = f"{separator} {member}" if has_required else member
                has_required |= key in required_keys
                body += (
                    f" {part}" if key in required_keys else f" ({part} {'' if has_required else separator})?"
                )
            body += f" ({separator} {others})*" if others else ""
        else:
            elements = [members[key] for key in required_keys | members]
            others = self._build_choice([*elements[MAX_SET_SIZE:], others])
            body = builder.build_subset(
                elements[:MAX_SET_SIZE], len(required_keys), others, separator, bounds
            )
        opening, closing = map(quote, syntax.brackets)
        return builder.add_rule(f"{opening} {body} {closing}")

    def _build_keys(self, keys: Iterable[str], syntax: ObjectSyntax) -> str:
        texts = [text for key in keys for text in (self._spell(key) if syntax == JSON else [key])]
        return f"({' | '.join(map(quote, dict.fromkeys(texts)))})"

    def _build_other_members(self, variant: Variant, syntax: ObjectSyntax, is_root: bool) -> str | None:
        """Arguments that list properties have no others, unless the schema says so."""
        schemas = [*variant.get_all("additionalProperties"), *variant.get_all("unevaluatedProperties")]
        if is_root and not schemas and variant.get_all("properties"):
            schemas = [False]
        names = self._schema.expand(variant.get_all("propertyNames"))
        name = names[0] if len(names) == 1 else Variant(())
        candidates = [(name, schemas)] + [
            (Variant((*name.conjuncts, {"pattern": pattern})), [schema])
            for patterns in variant.get_all("patternProperties")
            for pattern, schema in patterns.items()
        ]
        character = (
            _JSON_CHARACTER
            if syntax == JSON
            else _TAG_KEY_CHARACTER
            if syntax.text_member
            else _BARE_KEY_CHARACTER
        )
        choices = []
        for key_variant, value_schemas in candidates:
            if key := self._constrain_text(key_variant, character):
                key = f'("\\"" ({key}) "\\"")' if syntax == JSON else key
                key += f" & {self._build_keys(map(str, name.enum), syntax)}" if name.enum else ""
                key += f" & ~{self._build_keys(variant.keys, syntax)}" if variant.keys else ""
                choices.append(self._build_member(f"({key})", value_schemas, syntax))
        return self._build_choice(choices)

    def _build_member(self, key: str, schemas: Sequence[Any], syntax: ObjectSyntax) -> str | None:
        """`key` is a terminal expression."""
        builder, choices = self._builder, []
        value = self._build_value(schemas, syntax, skips_strings=syntax.text_member is not None)
        if syntax == JSON:
            return value and f"{builder.add_terminal(key)} {_COLON} {value}"
        forms = [
            (syntax.member, value and f"{value} {builder.build_marker(syntax.member.split('$value')[1])}")
        ]
        for variant in self._schema.expand(schemas) if syntax.text_member else ():
            if "string" in variant.types and (template := syntax.text_member):
                forms.append((template, self._build_raw_string(variant, template.split("$value")[1], "<")))
        for template, value in forms:
            before_key, after_key, _ = re.split(r"\$key|\$value", template)
            plain_text, rest = builder.split_marker(after_key)
            terminal = builder.add_terminal(f"{key} {quote(plain_text)}")
            choices.append(
                value
                and f"{builder.build_marker(before_key)} {terminal} {builder.build_marker(rest)} {value}"
            )
        return self._build_choice(choices)


def _list_patterns(variant: Variant) -> list[str]:
    formats = [name for name in variant.get_all("format") if name in _FORMAT_PATTERNS]
    return [*variant.get_all("pattern"), *(f"^{_FORMAT_PATTERNS[name]}$" for name in formats)]


def _convert_pattern(pattern: str) -> str:
    """A schema's pattern may match anywhere, whereas a terminal must match all of the text."""
    is_start_anchored, is_end_anchored = pattern.startswith("^"), bool(re.search(r"(?<!\\)\$\Z", pattern))
    core = regex_to_lark(pattern[is_start_anchored : len(pattern) - is_end_anchored], "dw")
    return f"({'' if is_start_anchored else ANY_TEXT} /(?:{core})/ {'' if is_end_anchored else ANY_TEXT})"
