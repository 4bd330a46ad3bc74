"""Prints an example's graph breaks as GraphMend counts them: graphs less one, without gradients.

    python count_breaks.py FILE:FUNC [--ignore-logging]

It imports from the current directory, and needs only the example's packages.
"""

import logging
import runpy
import sys
import warnings

import torch
import torch._dynamo


def main():
    sys.path.insert(0, "")
    file, function = sys.argv[1].split(":")
    torch.manual_seed(0)
    model, args, kwargs = runpy.run_path(file)[function]()
    if "--ignore-logging" in sys.argv:
        levels = ("debug", "info", "warning", "error")
        methods = [value for name, value in vars(logging.Logger).items() if name.startswith(levels)]
        torch._dynamo.config.ignore_logging_functions.update([*methods, print, warnings.warn])
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    with torch.no_grad():
        torch.compile(model, backend=backend, dynamic=False)(*args, **kwargs)
    if not graphs:
        sys.exit("nothing was captured, which is not the same as no breaks")
    print(len(graphs) - 1)


if __name__ == "__main__":
    main()
