"""The functions that a rewrite may copy into a user's file, where inline code cannot do the job.

A template calls one as `helpers.name(...)`. `catalog` reads them as text, so the host imports no
torch. Each decides only by types, shapes and dtypes, which a captured graph knows.
"""
