"""Load all of keyrow before its doctests, or pytest would import a lone module a second time."""

import keyrow

for name in keyrow.__all__:
    getattr(keyrow, name)
