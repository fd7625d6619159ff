"""The fourteen node types, and what to use in place of the names that are not among them."""

from typing import TypeAlias

from cellmesh.dsl.load import NodeTypes
from cellmesh.executors.agent import Agent
from cellmesh.executors.climb import Climb, ClimbState
from cellmesh.executors.conditional import Conditional
from cellmesh.executors.consensus import Consensus, ConsensusState
from cellmesh.executors.contract import Contract
from cellmesh.executors.conversation import Conversation
from cellmesh.executors.final import Final
from cellmesh.executors.gate import Gate
from cellmesh.executors.human_approval import ApprovalState, HumanApproval
from cellmesh.executors.inbox import Inbox, InboxState
from cellmesh.executors.join import Join
from cellmesh.executors.parallel import Parallel
from cellmesh.executors.service_call import ServiceCall
from cellmesh.executors.skill import Skill
from cellmesh.executors.subgraph import Subgraph, SubgraphState
from cellmesh.executors.tool import Tool

AnyMachineState: TypeAlias = (
    ApprovalState | ClimbState | ConsensusState | Conversation | InboxState | SubgraphState
)
"""The states that a snapshot can hold."""

NODE_TYPES = NodeTypes(
    types={
        "skill": Skill,
        "conditional": Conditional,
        "parallel": Parallel,
        "join": Join,
        "gate": Gate,
        "climb": Climb,
        "contract": Contract,
        "subgraph": Subgraph,
        "human_approval": HumanApproval,
        "inbox": Inbox,
        "tool": Tool,
        "agent": Agent,
        "consensus": Consensus,
        "service_call": ServiceCall,
    },
    final=Final,
    retired={
        "broadcast": "use `parallel` over the receivers, with a `service_call` to `messaging` in its body",
        "team": "use `consensus` with `agents`, or several `agent` nodes and a `join`",
        "checkpoint": "remove it: every step is journalled before the next depends on it",
        "retry": "put `retry: {attempts: N}` on the node that should be tried again",
        "timeout": "put `timeout` on the node, or in `metadata` for the whole run",
        "reflect": "use `climb`, with an `agent` in its body that reviews the state",
        "loop": "use `climb` to repeat until a condition holds, or `parallel` with `over` for a list",
        "python": "use `skill`, and register the function on a cell with `@cellmesh.skill`",
    },
)
