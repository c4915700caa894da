"""Chooses among sources that disagree about this process's rank. Launchers nest, and the innermost is right.

The rules, in order:

1. A world of one hides no larger one. Only torchrun and `meshkit run` may mean it, and are judged like any other.
2. An initialised torch.distributed or jax.distributed is the script's own word.
3. The variables that were set closest to this process are the innermost launcher's.
4. Where that does not tell, as on a node to which a launcher has copied all variables, the usual nesting does.
5. What is still unclear is an error.

Every rank must come to the same source, so two ranks that happen to be equal never decide which is chosen.
"""

from __future__ import annotations

from collections.abc import Sequence

from meshkit.errors import ConfigError
from meshkit.launch import rundir
from meshkit.launch.launch import Launch
from meshkit.launch.launchers import Layer
from meshkit.launch.sources import Source
from meshkit.launch.variables import generations


def innermost(sources: Sequence[Source], must_be_clear: bool) -> Launch:
    """Returns what the innermost of `sources` says. They are in the order of their layers.

    With `must_be_clear`, it raises ConfigError if that source cannot tell the rank, or an equal one contradicts it.
    """
    if any(source.launch.world_size > 1 for source in sources):
        sources = [source for source in sources if source.launch.world_size > 1 or source.layer is Layer.TORCHRUN]
    chosen, rivals = _choose(sources)
    if not must_be_clear:
        return chosen.launch
    if chosen.problem:
        raise ConfigError(f"this process's rank is not known ({chosen.launch.origin}): {chosen.problem}")
    for rival in rivals:
        if not _agree(chosen, rival):
            raise ConfigError(
                f"it is unclear which rank this process is: one source says {chosen.launch.origin}, and another "
                f"{rival.launch.origin}. Unset the variables that are wrong, or set MESHKIT_RANK and MESHKIT_WORLD_SIZE"
            )
    return chosen.launch


def _agree(one: Source, other: Source) -> bool:
    return (one.launch.rank, one.launch.world_size) == (other.launch.rank, other.launch.world_size)


def _choose(sources: Sequence[Source]) -> tuple[Source, Sequence[Source]]:
    """Returns the choice, and the sources that must agree with it."""
    libraries = [source for source in sources if source.layer is Layer.SCRIPT]
    if not libraries:
        return _among_launchers(sources)
    own, *rivals = libraries
    launchers = sources[len(libraries) :]
    launcher = _among_launchers(launchers)[0] if launchers else None
    if launcher and launcher.layer in (Layer.TORCHRUN, Layer.PLAIN) and _agree(own, launcher):
        return launcher, rivals  # it knows more, and other ranks may have joined by it before they set up the library
    # torchrun starts one process for each rank. A larger group is of those processes' children, and another is odd.
    if launcher and launcher.layer is Layer.TORCHRUN and launcher.launch.world_size >= own.launch.world_size:
        rivals.append(launcher)
    return own, rivals


def _among_launchers(sources: Sequence[Source]) -> tuple[Source, Sequence[Source]]:
    """Returns the choice by rules 3 and 4, and the sources that must agree with it."""
    if len(sources) == 1:
        return sources[0], ()
    # DMLC's trackers set its variables first, and then start the workers through MPI or Slurm. So their age is no help.
    ages = [None if source.layer is Layer.DMLC else generations(source.launch.variables) for source in sources]
    youngest = min(age for age in ages if age is not None)
    first, *tied = [source for source, age in zip(sources, ages, strict=True) if age in (None, youngest)]
    if first.launch.world_size == 1:
        others = [source for source in sources if source is not first]
        return first, (tied if rundir.run_directory() else others)
    if first.layer is Layer.PLAIN and tied and tied[0].layer is not Layer.DMLC:
        other = tied[0]
        # No scheduler runs inside a pod, but an MPI launcher does. A larger plain world is of children.
        if other.launch.world_size > first.launch.world_size and other.layer <= Layer.MPI:
            return other, [source for source in tied if source.layer is other.layer]
        is_unclear = other.launch.world_size >= first.launch.world_size and other.layer is not Layer.PLATFORM
        return first, ([other] if is_unclear else [])
    return first, [source for source in tied if source.layer is first.layer]
