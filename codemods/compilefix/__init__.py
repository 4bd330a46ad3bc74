"""Rewrites PyTorch source so that torch.compile and export capture a model whole."""

from compilefix.api import apply, check, verify
from compilefix.configuration import load_settings
from compilefix.engine.request import Lines
from compilefix.errors import CompilefixError
from compilefix.report import Evidence, Finding, ModelReport, Problem, Report, Rewrite
from compilefix.rules import all_rules, rule_named
from compilefix.rules.rule import Rule
from compilefix.settings import Settings
from compilefix.source.change import Change
from compilefix.source.file import Place

__all__ = [
    "Change",
    "CompilefixError",
    "Evidence",
    "Finding",
    "Lines",
    "ModelReport",
    "Place",
    "Problem",
    "Report",
    "Rewrite",
    "Rule",
    "Settings",
    "all_rules",
    "apply",
    "check",
    "load_settings",
    "rule_named",
    "verify",
]
