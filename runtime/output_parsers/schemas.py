"""JSON schemas: limits, normalization, expansion of their combinators, and validation."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from ...custom_ops.errors import InputError
from ..optional import require_packages
from .options import RequestOptions

with require_packages("Using tools or a json_schema", "jsonschema regex"):
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    from .validation import TimeBudget, check_pattern, create_validator

MAX_SCHEMA_LENGTH, MAX_SUBSCHEMA_COUNT = 1_000_000, 10_000
MAX_DEPTH = 100  # of nested subschemas, counted through references
MAX_VARIANT_COUNT, MAX_CONJUNCT_COUNT = 4096, 256
MAX_MIN_LENGTH = 10_000
MAX_ENFORCED_COUNT = 4096  # the lexer needs new states for each character that it counts
TYPES: tuple[str, ...] = ("object", "array", "string", "number", "integer", "boolean", "null")

_SINGLE = (
    *("items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "dependentSchemas")
_COUNTS = tuple(
    bound + noun for bound in ("min", "max") for noun in ("Length", "Items", "Properties", "Contains")
)
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def _is_list_of(value: Any, element_type: Any) -> bool:
    return isinstance(value, list) and all(isinstance(element, element_type) for element in value)


_KEYWORD_CHECKS = {
    **dict.fromkeys(_SINGLE, lambda value: isinstance(value, dict | bool)),
    **dict.fromkeys(_LISTS, lambda value: _is_list_of(value, dict | bool)),
    **dict.fromkeys(
        _MAPS, lambda value: isinstance(value, dict) and _is_list_of([*value.values()], dict | bool)
    ),
    **dict.fromkeys(_COUNTS, lambda value: type(value) in (int, float) and value >= 0 and value % 1 == 0),
    **dict.fromkeys(NUMBER_KEYWORDS, lambda value: type(value) in (int, float)),
    **dict.fromkeys(("$ref", "format", "pattern"), lambda value: isinstance(value, str)),
    "multipleOf": lambda value: type(value) in (int, float) and value > 0,
    "type": lambda value: all(name in TYPES for name in (value if isinstance(value, list) else [value])),
    "enum": lambda value: isinstance(value, list),
    "required": lambda value: _is_list_of(value, str),
    "dependentRequired": lambda value: (
        isinstance(value, dict) and all(_is_list_of(v, str) for v in value.values())
    ),
    "$dynamicRef": lambda value: False,
}


def get_json_type(value: Any) -> str:
    names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
    return "integer" if isinstance(value, float) and value.is_integer() else names.get(type(value), "null")


@dataclass(frozen=True)
class Variant:
    """One choice of every `anyOf` and `oneOf`: a value must satisfy all of `conjuncts`."""

    conjuncts: tuple[dict[str, Any], ...]

    def get_all(self, keyword: str) -> list[Any]:
        return [schema[keyword] for schema in self.conjuncts if keyword in schema]

    def get_bounds(self, noun: str) -> tuple[int, int | None]:
        """The bounds on "Length", "Items" or "Properties" that a grammar enforces."""
        maximum = min(self.get_all(f"max{noun}"), default=None)
        is_enforced = maximum is not None and maximum <= MAX_ENFORCED_COUNT
        return int(max(self.get_all(f"min{noun}"), default=0)), int(maximum or 0) if is_enforced else None

    @cached_property
    def enum(self) -> list[Any] | None:
        first, *others = [*self.get_all("enum"), *([value] for value in self.get_all("const"))] or [None]
        for values in others:
            spellings = {repr(value) for value in values}
            first = [value for value in first or () if repr(value) in spellings]
        return first

    @cached_property
    def types(self) -> set[str]:
        types = set(TYPES) if self.enum is None else set(map(get_json_type, self.enum))
        for names in self.get_all("type"):
            names = [names] if isinstance(names, str) else names
            types &= {*names, "integer"} if "number" in names else set(names)
        return types

    @cached_property
    def required_keys(self) -> dict[str, None]:
        return {key: None for keys in self.get_all("required") for key in keys}

    @cached_property
    def keys(self) -> dict[str, None]:
        return {
            key: None for properties in self.get_all("properties") for key in properties
        } | self.required_keys

    def get_item_schemas(self, index: int) -> list[Any]:
        return [
            schema["prefixItems"][index]
            if index < len(schema.get("prefixItems", ()))
            else schema.get("items", True)
            for schema in self.conjuncts
        ]


class Schema:
    def __init__(self, source: Mapping[str, Any], label: str, is_strict: bool, budget: TimeBudget) -> None:
        """Unless `is_strict`, an invalid keyword is ignored: tools often have one."""
        self.label, self.budget = label, budget
        self.property_names: set[str] = set()
        self.generated_schemas: list[Any] = []  # kept alive, since caches identify a subschema by its id
        self._targets: dict[str, Any] = {}  # by `$ref`
        self._variants: dict[int, list[Variant]] = {}  # by the subschema's id
        with budget:
            self.root = self._copy_source(source, is_strict)
            self._normalize(is_strict)
            self.variants = self.expand([self.root])

    def expand(self, schemas: Iterable[Any], depth: int = 0) -> list[Variant]:
        """The variants of a value that must satisfy all of `schemas`."""
        return self._intersect(self._expand_schema(schema, depth) for schema in schemas if schema is not True)

    def get_property_schemas(self, variant: Variant, key: str) -> list[Any]:
        schemas = []
        for schema in variant.conjuncts:
            patterns = schema.get("patternProperties", {})
            matches = [patterns[pattern] for pattern in patterns if self.budget.search(pattern, key)]
            matches += [schema["properties"][key]] if key in schema.get("properties", {}) else []
            schemas += matches or [schema.get("additionalProperties", True)]
        return schemas

    def declares(self, key: str) -> bool:
        """Whether `key` is a property of the root, or the root lists none."""
        return any(key in variant.keys for variant in self.variants) or not any(v.keys for v in self.variants)

    def get_argument_types(self, key: str) -> set[str]:
        with self.budget:
            schemas = [
                self.get_property_schemas(variant, key) for variant in self._get_declaring_variants(key)
            ]
            return {
                name
                for conjunction in schemas
                for variant in self.expand(conjunction)
                for name in variant.types
            }

    def accepts_argument(self, key: str, value: Any, other_arguments: Mapping[str, Any]) -> bool:
        """Whether a variant that `other_arguments` leave possible accepts this value."""

        def accepts(variant: Variant, arguments: Mapping[str, Any]) -> bool:
            properties = {name: {"allOf": self.get_property_schemas(variant, name)} for name in arguments}
            return not self.find_violation(arguments, {"properties": properties})

        with self.budget:
            variants = self._get_declaring_variants(key)
            variants = [variant for variant in variants if accepts(variant, other_arguments)] or variants
            return any(accepts(variant, {key: value}) for variant in variants)

    def find_violation(self, value: Any, schema: Any = None) -> str | None:
        with self.budget:
            try:
                error = next(self._validator.descend(value, self.root if schema is None else schema), None)
            except (RecursionError, Unresolvable, ArithmeticError, ValueError) as failure:
                return f"it cannot be validated ({str(failure)[:200]})"
        return error and f"`{error.validator}` fails at {error.json_path} ({error.message[:200]})"

    def refuse(self, cause: str) -> InputError:
        return InputError(f"{self.label} cannot be used: {cause}.")

    @cached_property
    def _validator(self) -> Any:
        return create_validator(self._targets, self.budget)

    def _copy_source(self, source: Mapping[str, Any], is_strict: bool) -> dict[str, Any]:
        try:
            data = json.dumps(source, ensure_ascii=False, allow_nan=not is_strict).encode()
        except (ValueError, TypeError) as error:
            raise self.refuse(f"it is not valid JSON ({error})") from error
        if len(data) > MAX_SCHEMA_LENGTH:
            raise self.refuse(f"it exceeds {MAX_SCHEMA_LENGTH:,} bytes")
        return json.loads(data)

    def _get_declaring_variants(self, key: str) -> list[Variant]:
        return [variant for variant in self.variants if key in variant.keys] or self.variants

    def _expand_schema(self, schema: Any, depth: int) -> list[Variant]:
        if schema is False:
            return []
        if id(schema) not in self._variants:
            if depth > MAX_DEPTH:
                raise self.refuse(
                    f"`$ref` is circular, or subschemas are nested more than {MAX_DEPTH} levels deep"
                )
            targets = [self._targets[schema["$ref"]]] if "$ref" in schema else []
            factors = [[Variant((schema,))], self.expand([*targets, *schema.get("allOf", ())], depth + 1)]
            for choices in (schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema):
                expansions = [self.expand([choice], depth + 1) for choice in choices]
                self._check_variant_count(sum(map(len, expansions)))
                factors.append([variant for variants in expansions for variant in variants])
            self._variants[id(schema)] = self._intersect(factors)
        return self._variants[id(schema)]

    def _intersect(self, factors: Iterable[Sequence[Variant]]) -> list[Variant]:
        variants = [Variant(())]
        for factor in factors:
            self._check_variant_count(len(variants) * len(factor))
            pairs, variants = product(variants, factor), []
            for left, right in pairs:
                self.budget.check()
                conjuncts = {id(schema): schema for schema in left.conjuncts + right.conjuncts}
                if len(conjuncts) > MAX_CONJUNCT_COUNT:
                    raise self.refuse(f"more than {MAX_CONJUNCT_COUNT} subschemas apply to one value")
                variants.append(Variant(tuple(conjuncts.values())))
        return variants

    def _check_variant_count(self, count: int) -> None:
        if count > MAX_VARIANT_COUNT:
            raise self.refuse(
                f"`anyOf` and `oneOf` give one value more than {MAX_VARIANT_COUNT:,} alternatives"
            )

    def _normalize(self, is_strict: bool) -> None:
        """Check every reachable subschema, rewrite it to draft 2020-12, and resolve its `$ref`."""
        resolver = Registry().resolver_with_root(
            DRAFT202012.create_resource(self.root | {"$id": self._base_uri})
        )
        pending, visited, keywords = [self.root], {}, set()
        while pending:
            schema = pending.pop()
            if isinstance(schema, bool) or visited.get(id(schema)) is schema:
                continue
            visited[id(schema)] = schema
            if len(visited) + len(pending) > MAX_SUBSCHEMA_COUNT:
                raise self.refuse(f"it has more than {MAX_SUBSCHEMA_COUNT:,} subschemas")
            self.budget.check()
            _upgrade_keywords(schema)
            for keyword, value in list(schema.items()):
                if cause := self._check_keyword(keyword, value, resolver):
                    if is_strict and value is not None:
                        raise self.refuse(f"`{keyword}` is {repr(value)[:100]}, which {cause}")
                    del schema[keyword]
            keywords |= schema.keys()
            self.property_names |= {*schema.get("properties", ()), *schema.get("required", ())}
            pending += [self._targets[schema["$ref"]]] if "$ref" in schema else []
            pending += [schema[keyword] for keyword in _SINGLE if keyword in schema]
            pending += [child for keyword in _LISTS for child in schema.get(keyword, ())]
            pending += [child for keyword in _MAPS for child in schema.get(keyword, {}).values()]
        for schema in visited.values() if "patternProperties" in keywords else ():
            # For this keyword, jsonschema matches the patterns without a timeout.
            if schema.pop("unevaluatedProperties", None) is not None and is_strict:
                raise self.refuse("it has both `unevaluatedProperties` and `patternProperties`")

    def _check_keyword(self, keyword: str, value: Any, resolver: Any) -> str | None:
        if keyword in _KEYWORD_CHECKS and not _KEYWORD_CHECKS[keyword](value):
            return "is invalid or not supported"
        if keyword in ("minLength", "minItems", "minProperties") and value > MAX_MIN_LENGTH:
            return f"exceeds {MAX_MIN_LENGTH:,}"
        if keyword == "$ref" and value not in self._targets:
            try:
                target = self.root if value == "#" else resolver.lookup(value).contents
            except (Unresolvable, AttributeError, TypeError, ValueError):  # it also reads invalid subschemas
                target = None
            if not isinstance(target, dict | bool):
                return "is not a subschema of this schema"
            self._targets[value] = target
        patterns = {"pattern": [value], "patternProperties": value}.get(keyword, ())
        return next(filter(None, (check_pattern(pattern, self.budget) for pattern in patterns)), None)

    @property
    def _base_uri(self) -> str:
        uri = self.root.get("$id")
        return uri if isinstance(uri, str) and re.fullmatch(r"\w+:[\w/.:-]+", uri) else "urn:schema"


class RequestSchemas:
    """A request's schemas, each built on first use. They share one time budget."""

    def __init__(self, options: RequestOptions) -> None:
        self._options, self._budget, self._tool_schemas = options, TimeBudget(), {}

    @cached_property
    def response_schema(self) -> Schema:
        return Schema(self._options.json_schema or {}, "json_schema", True, self._budget)

    def get_tool_schema(self, name: str | None) -> Schema:
        """An unknown tool may have any arguments."""
        if name not in self._tool_schemas:
            function = self._options.callable_functions.get(name or "")
            source = {} if function is None else function.get("parameters") or {"properties": {}}
            is_strict = self._options.enforces_schema(name or "")
            self._tool_schemas[name] = Schema(
                source, f"The schema of the tool {name}", is_strict, self._budget
            )
        return self._tool_schemas[name]


def _upgrade_keywords(schema: dict[str, Any]) -> None:
    """Rewrite the keywords of earlier drafts and of OpenAPI."""
    schema.pop("$schema", None)  # it would select a validator that has no time budget
    additional_items = schema.pop("additionalItems", True)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], additional_items
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    if isinstance(schema.get("type"), str):  # Google's SDKs write it in uppercase
        schema["type"] = schema["type"].lower()
    if schema.get("nullable") is True and isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]
    if isinstance(dependencies := schema.pop("dependencies", None), dict):
        schema["dependentSchemas"] = {
            k: {"required": v} if isinstance(v, list) else v for k, v in dependencies.items()
        }
