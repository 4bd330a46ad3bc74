"""Starts the recorder in each Python process of the user's command."""

import importlib.machinery
import importlib.util
import os
import runpy
import sys

HERE = os.path.dirname(os.path.abspath(__file__))

sys.path[:] = [entry for entry in sys.path if entry != HERE]
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if hidden and hidden.loader:
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))

runpy.run_path(os.path.join(os.path.dirname(HERE), "launch.py"))  # makes the package importable
importlib.import_module("compilefix.worker.recording.recorder").start_recorder()
