"""JSON schemas: what they mean, what they cost, and matching them through llguidance.

A schema is a plain `dict`, and each schema nested in it is called a part. It goes this way:

1. `prepare.parsed` reads it, and `intent` spells out what its author plainly meant.
2. In a chat, `closing` forbids the keys that the schema does not list.
3. `prepare.enforceable` makes of it a schema for llguidance. `rewrites` replaces the keywords that
   llguidance lacks, while `references` and `cost` refuse what would crash it or take too long.
4. In a chat, `validation` checks the finished value for the rules that no grammar can enforce.
"""
