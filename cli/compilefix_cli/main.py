"""The commands."""

import gc
import os
import sys
from pathlib import Path
from typing import Any

import click

import compilefix
from compilefix import CompilefixError, Lines, Report
from compilefix.rules import list_rule_names
from compilefix.validation.environment import get_inherited_environment
from compilefix_cli import options, stdin
from compilefix_cli.formats import render_report
from compilefix_cli.formats import rules as rule_pages
from compilefix_cli.formats.text import colour_diff, escape_control_characters
from compilefix_cli.progress import Spinner
from compilefix_cli.review import Reviewer
from compilefix_cli.signals import TerminationRequested, raise_on_termination


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="compilefix", prog_name="compilefix")
def cli() -> None:
    """Rewrite PyTorch source so that torch.compile and export capture a model whole.

    Exit status: 0 when nothing remains, 1 when findings remain or a dry run has a diff, 2 when
    the command failed.
    """


@cli.command()
@options.source_options
@click.option("--dry-run", "--diff", is_flag=True, help="Write nothing, and print a patch.")
@click.option("--interactive", "-i", is_flag=True, help="Show each validated rewrite and ask.")
@click.option(
    "--range",
    "span",
    callback=options.parse_line_range,
    metavar="START-END",
    help="Only these lines.",
)
@click.option(
    "--report", "report_path", type=click.Path(dir_okay=False), help="Also write an HTML page."
)
@click.option(
    "--unsafe-fixes/--no-unsafe-fixes", default=None, help="Allow one stated difference each."
)
@click.option(
    "--validate/--no-validate",
    default=None,
    help="Without validation, run nothing and write what the source shows to be safe.",
)
@click.option(
    "--min-torch",
    metavar="VERSION",
    help="The oldest torch that rewritten code must run on. Default: what the project declares.",
)
@click.option("--benchmark/--no-benchmark", default=None, help="Time each model before and after.")
@options.validation_options
@options.output_options
def apply(
    paths: tuple[str, ...],
    stdin_filename: str | None,
    dry_run: bool,
    interactive: bool,
    span: tuple[int, int] | None,
    report_path: str | None,
    **overrides: Any,
) -> None:
    """Find, rewrite, validate and write; report capture before and after."""
    input_paths, buffers = stdin.resolve_inputs(paths, stdin_filename)
    settings = options.build_settings(input_paths, overrides)
    if span and (len(input_paths) > 1 or os.path.isdir(input_paths[0])):
        raise click.UsageError("--range needs one file")
    if interactive and buffers:
        raise click.UsageError("--interactive needs stdin for your answers")
    if report_path and not (
        report_path.endswith((".html", ".htm")) and Path(report_path).parent.is_dir()
    ):
        raise click.UsageError("--report needs a name that ends in .html, in an existing directory")
    with raise_on_termination(), Spinner() as spinner:
        report = compilefix.apply(
            input_paths,
            settings,
            write=not (dry_run or buffers),
            buffers=buffers,
            lines=Lines(Path(input_paths[0]), *span) if span else None,
            review=Reviewer(settings, spinner) if interactive else None,
            progress=spinner,
        )
    if buffers and not dry_run and report.exit_status < 2:
        report = report.as_written()
    if report_path:
        from compilefix_cli.formats import html

        Path(report_path).write_text(html.render_page(report), encoding="utf-8")
    click.echo(render_report(report, "apply", settings), err=dry_run or bool(buffers))
    if dry_run:
        _show_patch(report)
    elif buffers:
        is_rewritten = report.changes and report.is_written
        click.echo(
            report.changes[0].new.encode() if is_rewritten else stdin.read_content(), nl=False
        )
    sys.exit(report.exit_status)


def _show_patch(report: Report) -> None:
    patch = b"".join(change.patch() for change in report.changes)
    if patch and sys.stdout.isatty():
        click.echo(colour_diff(patch.decode(errors="replace").splitlines()))
    else:
        click.echo(patch, nl=False)


@cli.command()
@options.source_options
@options.jobs_option
@options.output_options
def check(paths: tuple[str, ...], stdin_filename: str | None, **overrides: Any) -> None:
    """List findings from the source alone. Runs none of your code."""
    input_paths, buffers = stdin.resolve_inputs(paths, stdin_filename)
    settings = options.build_settings(input_paths, overrides)
    gc.disable()  # the process is too short-lived to benefit from collection
    report = compilefix.check(input_paths, settings, buffers=buffers)
    click.echo(render_report(report, "check", settings))
    sys.exit(report.exit_status)


@cli.command()
@click.argument("old", type=click.Path())
@click.argument("new", type=click.Path(), required=False)
@click.option("--against", metavar="REVISION", help="Compare one path with a git revision.")
@options.validation_options
@options.output_options
def verify(old: str, new: str | None, against: str | None, **overrides: Any) -> None:
    """Validate an edit made by someone else: OLD NEW, or PATH --against HEAD."""
    settings = options.build_settings([old], overrides)
    with raise_on_termination(), Spinner() as spinner:
        report = compilefix.verify(old, new, settings, against=against, progress=spinner)
    click.echo(render_report(report, "verify", settings))
    sys.exit(report.exit_status)


@cli.command()
@click.argument("name", required=False, shell_complete=options.create_completer(list_rule_names))
@click.option("--markdown", is_flag=True, help="Explain them all, as one Markdown page.")
def rules(name: str | None, markdown: bool) -> None:
    """List the rules, or explain one with its example."""
    if name:
        click.echo(rule_pages.render_page(compilefix.rule_named(name)))
    else:
        show = rule_pages.render_markdown if markdown else rule_pages.render_list
        click.echo(show(compilefix.all_rules().values()))


@cli.command()
def lsp() -> None:
    """Run the language server on stdio."""
    try:
        from compilefix_cli.language_server import serve_stdio
    except ModuleNotFoundError:
        raise CompilefixError("the server needs pygls: pip install 'compilefix[lsp]'") from None
    sys.exit(serve_stdio())


def _restart_without_python_variables() -> None:
    """`PYTHONOPTIMIZE=2` drops docstrings from syntax trees, and only a restart undoes that."""
    environment = get_inherited_environment()
    if os.name == "posix" and any(n.startswith("PYTHON") for n in os.environ.keys() - environment):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def main() -> None:
    _restart_without_python_variables()
    gc.set_threshold(200_000, 50, 50)  # syntax trees are many small objects, and stay in use
    status = 2
    try:
        sys.exit(cli(prog_name="compilefix", standalone_mode=False))
    except click.ClickException as error:
        error.show()
    except click.Abort:
        click.echo("Interrupted.", err=True)
        status = 130
    except TerminationRequested as request:
        status = request.exit_status
    except (CompilefixError, OSError) as error:
        click.echo(f"error: {escape_control_characters(str(error))}", err=True)
    except Exception as error:
        if os.environ.get("COMPILEFIX_DEBUG"):
            raise
        click.echo(f"error: internal error in compilefix: {error!r}", err=True)
        click.echo("Run with COMPILEFIX_DEBUG=1 to get the traceback for a bug report.", err=True)
    finally:
        gc.freeze()  # collecting the trees at exit takes longer than parsing them
    stdin.echo_original_buffer(sys.argv[1:])
    sys.exit(status)
