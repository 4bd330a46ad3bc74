"""The script that starts the worker, in an interpreter that need not have compilefix."""

import os
import sys
import types

HERE = os.path.dirname(os.path.abspath(__file__))

# The package's own __init__ needs libraries that the user's environment may lack.
package = types.ModuleType("compilefix")
package.__path__ = [os.path.dirname(HERE)]
sys.modules["compilefix"] = package
sys.path[:] = [entry for entry in sys.path if entry != HERE]

if __name__ == "__main__":
    from compilefix.worker.server import serve_requests

    serve_requests()
