"""The declared interface for adapters: all that they may use beyond the public verbs.

They import nothing else of the core, and `make lint` checks that. It is no part of the public API.
"""

from meshkit.core.unread import accept_losses
from meshkit.elastic.iterator import steps_with_own_numbers
from meshkit.elastic.step import Step, is_on_newcomer, note_dataset, try_of
from meshkit.elastic.tries import Weight, current_try, latest_try, part_of
from meshkit.group import planned_all_reduce
from meshkit.internal.calls import (
    all_gather_object,
    all_to_all_on_device,
    broadcast_object,
    export,
    is_worker,
    start,
    start_receive,
    wait,
)
from meshkit.internal.groups import (
    abort,
    act_as_process_group,
    connect_as_launched,
    default_timeout,
    expects_newcomers,
    init_keywords,
    is_broken,
    join_through_store,
    view_id,
)
from meshkit.internal.launching import ONE_HOST_VARIABLES, outer_launch, variables_of
from meshkit.internal.local_values import check_scaling, reduce_here, sharing_memory
from meshkit.internal.services import open_agent, open_store
from meshkit.internal.stand_ins import all_reduce_with_stand_ins, stand_in
from meshkit.launch.launch import Launch
from meshkit.launch.spawning import expose_script_classes
from meshkit.process.no_compile import no_compile
from meshkit.process.stacks import call_site, called_from, look_past, recorded_call_site
from meshkit.values.arithmetic import TRUNCATED_MEAN, WRAPPING_SUM
from meshkit.values.containers import has_state_dict
from meshkit.values.digests import digest_leaves, digest_of
from meshkit.values.graphs import guard_in_place, guarded, has_graph
from meshkit.values.pytree import map_leaves
from meshkit.values.tensors import is_tensor, torch
from meshkit.world import default_group, has_joined, has_launcher

__all__ = [
    "ONE_HOST_VARIABLES",
    "TRUNCATED_MEAN",
    "WRAPPING_SUM",
    "Launch",
    "Step",
    "Weight",
    "abort",
    "accept_losses",
    "act_as_process_group",
    "all_gather_object",
    "all_reduce_with_stand_ins",
    "all_to_all_on_device",
    "broadcast_object",
    "call_site",
    "called_from",
    "check_scaling",
    "connect_as_launched",
    "current_try",
    "default_group",
    "default_timeout",
    "digest_leaves",
    "digest_of",
    "expects_newcomers",
    "export",
    "expose_script_classes",
    "guard_in_place",
    "guarded",
    "has_graph",
    "has_joined",
    "has_launcher",
    "has_state_dict",
    "init_keywords",
    "is_broken",
    "is_on_newcomer",
    "is_tensor",
    "is_worker",
    "join_through_store",
    "latest_try",
    "look_past",
    "map_leaves",
    "no_compile",
    "note_dataset",
    "open_agent",
    "open_store",
    "outer_launch",
    "part_of",
    "planned_all_reduce",
    "recorded_call_site",
    "reduce_here",
    "sharing_memory",
    "stand_in",
    "start",
    "start_receive",
    "steps_with_own_numbers",
    "torch",
    "try_of",
    "variables_of",
    "view_id",
    "wait",
]
