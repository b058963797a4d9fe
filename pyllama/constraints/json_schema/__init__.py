"""JSON schemas: what they mean, what they cost, and matching them through llguidance.

A schema is a plain `dict`, and each schema nested in it is called a part. It goes this way:

1. `reading` brings it into one normal form, and `intent` spells out what its author plainly meant.
2. In a chat, `conflicts` drops a format that its pattern rules out, and `closing` forbids the keys
   that the schema does not list.
3. `prepare` makes of it a schema for llguidance. `rewrites` replaces the keywords that llguidance
   lacks, while `references` and `cost` refuse what would crash it or take too long.
4. In a chat, `loosening` leaves out of the grammar whatever it still cannot enforce, and
   `validation` checks the finished value against the whole schema.

Each rule that is left out on the way is a `Gap`. `Sampling` refuses a schema that has any.
"""
