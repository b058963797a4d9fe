"""The classes of all our commands, which refuse an option that is given twice."""

from collections import Counter

import click


class Command(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """click would keep the last value of a repeated option, and silently drop the others."""
        # The parser's third result lists an option once for each time that it was given.
        _, _, given = self.make_parser(context).parse_args(args.copy())
        for option, count in Counter(given).items():
            takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if takes_one and count > 1 and not context.resilient_parsing:
                name = max(option.opts, key=len)
                raise click.UsageError(
                    f"{name} takes one value, and was given {count} times; keep one", context
                )
        return super().parse_args(context, args)


class Group(Command, click.Group):
    command_class = Command
