"""A plugin's exception, in the words that its author needs."""

import traceback

#: How the names of the modules of plugin files begin.
FILE_MODULES = "ce_gateway_plugin_"


def describe(error: BaseException) -> str:
    """On one line, with the last place in a plugin's own file, since a library's is of no use."""
    steps = list(traceback.walk_tb(error.__traceback__))
    own = [each for each in steps if each[0].f_globals.get("__name__", "").startswith(FILE_MODULES)]
    text = f"{type(error).__name__}: {error}"
    if not steps or (isinstance(error, SyntaxError) and not own):
        return text
    frame, line = (own or steps)[-1]
    return f"{text} ({frame.f_code.co_filename}, line {line})"
