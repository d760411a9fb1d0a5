"""A request's options and its reply: reasoning and tool-call parsers, JSON schemas and grammars."""
