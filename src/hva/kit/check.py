"""Declares checks."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast, get_args

from hva.kit.binding import BoundFunction, bind, explains_arguments
from hva.kit.faults import Fault
from hva.kit.mistakes import SITE_FILES, as_sent
from hva.kit.needs import NEEDS, Need, names_in_order, uses_of
from hva.kit.strays import file_of, is_hvas
from hva.model.spec import CheckSpec, GroupKind, KnownBug, Level, Scope, Use

Body = TypeVar("Body", bound=Callable[..., None])
T = TypeVar("T")

_ID = re.compile(r"\w[\w.-]*", re.ASCII)
_CATEGORY = re.compile(r"[\w.-]+(/[\w.-]+)*", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_LONGEST_LIMIT_S = 7 * 86400


@dataclass(frozen=True)
class Check:
    spec: CheckSpec
    body: BoundFunction
    faults: tuple[Fault, ...]


REGISTRY: dict[str, Check] = {}


@explains_arguments('@check("my_id", category="site/smoke")')
def check(
    id: str | None = None,
    *,
    category: str,
    needs: Iterable[Need] = (),
    catches: Iterable[Fault] = (),
    timeout_s: float = 30,
    fresh_process: bool = False,
    env: Mapping[str, str] | None = None,
    disruptive: bool = False,
    scope: Scope = "rank",
    level: Level = "standard",
    uses: Iterable[Use] = (),
    sends: bool = True,
    known_bugs: Iterable[KnownBug] = (),
    given: Mapping[str, Any] | None = None,
) -> Callable[[Body], Body]:
    """Registers a function as a check. It passes by returning, and fails by raising.

    `id` defaults to the function's name, and the docstring says why the check matters. A family is one function
    under several of these decorators, each with its own `given` arguments. `uses` adds to what its fixtures and needs
    say that it works on. `sends=False` marks a pair's check that passes even if no packet gets through.
    docs/extend/checks.md has the rest.
    """

    def register(function: Body) -> Body:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"a check is a function, not {function!r:.80}")
        name = function.__name__ if id is None else id
        _validate(name, category, timeout_s, function)
        if scope not in get_args(Scope) or level not in get_args(Level):
            raise ValueError(f"scope is one of {get_args(Scope)}, and level one of {get_args(Level)}")
        if not all(isinstance(each or {}, Mapping) for each in (env, given)):
            raise TypeError("env and given are dicts, as env={'NCCL_DEBUG': 'INFO'}")
        body = bind(function, given or {})
        faults = _list_of(Fault, catches, "catches", 'drop("memcpy"), or a function under @causes("CODE")')
        own_needs = _list_of(Need, needs, "needs", 'has_program("fio"), runs_on("cuda"), or a function under @need')
        own_uses = cast(frozenset[Use], frozenset(_list_of(str, uses, "uses", '"optional nic"')))
        group = _group_of(name, body)
        if group == scope == "host":
            raise ValueError(f"{name} has scope='host', so its HostWorld would have one rank; leave the scope out")
        all_needs = [*(each for fixture in body.fixtures for each in fixture.needs), *own_needs]
        need_names = names_in_order(all_needs)
        spec = CheckSpec(
            id=name,
            category=category,
            purpose=inspect.getdoc(function) or "",
            of_the_site=not is_hvas(file_of(function)),
            group=group,
            scope=scope,
            level=level,
            timeout_s=float(timeout_s),
            fresh_process=bool(fresh_process or env),
            env=_variables(env or {}),
            disruptive=bool(disruptive),
            replayable=bool(body.fixtures) and all(fixture.replayable for fixture in body.fixtures),
            measures=any(fixture.measures for fixture in body.fixtures),
            parts=tuple(dict.fromkeys(fixture.part for fixture in body.fixtures if fixture.part)),
            uses=_uses(body, all_needs, own_uses, group == "pair", sends),
            needs=need_names,
            gpu_needs=tuple(each for each in need_names if "gpu" in NEEDS[each].uses),
            faults=tuple(fault.spec for fault in faults),
            known_bugs=tuple(known_bugs),
        )
        if spec.of_the_site:
            spec = as_sent(spec, f"the declaration of {name}")
            SITE_FILES.add(file_of(function))
        REGISTRY[name] = Check(spec, body, faults)
        return function

    return register


def _list_of(kind: type[T], values: Iterable[T], argument: str, examples: str) -> tuple[T, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{argument} is a list: write {argument}=[...], with items such as {examples}")
    items = tuple(values)
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(
                f"{argument} can't have {getattr(item, '__name__', item)!r}; it takes items such as {examples}"
            )
    return items


def _uses(
    body: BoundFunction, needs: Iterable[Need], own: frozenset[Use], paired: bool, sends: bool
) -> tuple[Use, ...]:
    """Returns what a check works on. Only a fixture gives it a GPU or a NIC: a need merely asks about one."""
    if unknown := own.difference(get_args(Use)):
        raise ValueError(f"uses are among {get_args(Use)}, and {min(unknown)!r} is not")
    uses = {*own, *(fixture.part for fixture in body.fixtures if fixture.part), *(uses_of(needs) - {"gpu", "nic"})}
    if paired and "nic" in uses:
        uses |= {"path", "traffic"} if sends else {"path"}
    return tuple(sorted(uses))


def validate_names(name: str, category: str) -> None:
    """Raises ValueError unless a new check may have them."""
    if not isinstance(name, str) or not _ID.fullmatch(name):
        raise ValueError(f"a check's id is letters, digits, '_', '.' and '-', not {name!r}")
    if name in REGISTRY:
        earlier = REGISTRY[name]
        where = file_of(earlier.body.function) if earlier.spec.of_the_site else "hva itself"
        raise ValueError(f"there already is a check with the id {name!r}, in {where}")
    if not isinstance(category, str) or not _CATEGORY.fullmatch(category):
        raise ValueError(f"a category looks like 'site/smoke', not {category!r}")
    if category.partition("/")[0] in ("hip", "cuda", "opencl"):
        raise ValueError(f"write the category {category!r} with 'gpu/', which stands for the back end in use")


def _validate(name: str, category: str, timeout_s: float, function: Callable[..., Any]) -> None:
    validate_names(name, category)
    if not isinstance(timeout_s, int | float) or not 0 < timeout_s <= _LONGEST_LIMIT_S:
        raise ValueError(f"timeout_s is a number above 0 and at most {_LONGEST_LIMIT_S}, not {timeout_s!r}")
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(function) for test in lazy):
        raise TypeError(f"{name} is async or a generator, so calling it would check nothing")


def _group_of(name: str, body: BoundFunction) -> GroupKind:
    together = {fixture.group: fixture.__name__ for fixture in body.fixtures if fixture.group != "rank"}
    if len(together) > 1:
        raise TypeError(f"{name} asks for {' and '.join(together.values())}; a check runs in one group, so keep one")
    return next(iter(together), "rank")


def _variables(env: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    for name, value in env.items():
        if not (isinstance(name, str) and _VARIABLE.fullmatch(name) and isinstance(value, str) and "\0" not in value):
            raise ValueError(
                f"env maps names of variables to text, as {{'NCCL_DEBUG': 'INFO'}}, not {name!r}: {value!r}"
            )
        if name.startswith("LD_"):
            raise ValueError(
                f"env can't set {name}: the loader has read it before a check starts. Set it for hva itself"
            )
    return tuple(env.items())
