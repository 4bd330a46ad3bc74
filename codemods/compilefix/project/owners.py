"""Finds the classes whose constructor has run before a function is called."""

from compilefix.project.classes import Class
from compilefix.project.references import find_references
from compilefix.project.scope import Scope


def find_owners(scope: Scope) -> list[Class]:
    """Return the module classes of which one is instantiated when `scope` runs; [] if unknown."""
    if scope.owner:
        return [scope.owner] if scope.owner.is_module and scope.self_name else []
    references = find_references(scope)
    callers = [caller for caller, _ in references.calls]
    if references.unresolved_uses or not all(c.owner and c.module is scope.module for c in callers):
        return []
    owners = [find_owners(caller) for caller in callers]
    return list(dict.fromkeys(cls for classes in owners for cls in classes)) if all(owners) else []
