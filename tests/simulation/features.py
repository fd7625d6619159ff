"""What a seed turns on. A few features and faults at a time reach deeper than all, and cost less."""

from random import Random

from cellmesh.executors.registry import NODE_TYPES

FEATURES = {
    "steady": 0.07,  # No outcome depends on time or order, and the runs are repeated with no faults.
    "large": 0.05,  # More nodes, nested more deeply.
    "slow": 0.04,  # Long steps and waits, and the product's own intervals between polls.
    "company": 0.07,  # A second run.
    "groups": 0.08,  # A commit waits a while for those of other runs, as if they were ready together.
    "effects": 0.4,  # Only nodes that act, and most of them skills.
    "placement": 0.4,  # Regions and clearance, which also send steps to peers.
    "holds": 0.25,  # Failures and crashes wait for an operator.
    "timeouts": 0.25,
    "compensation": 0.3,
    "expressions": 0.2,  # Waits, quorums and thresholds are computed.
    "finally": 0.15,
    "meddling": 0.2,  # Cancels, pauses and variables.
    "migrations": 0.05,
    "snapshots": 0.35,  # Many are written, and old entries leave the store early.
    "archive": 0.13,
    "ledger": 0.06,
    "tampering": 0.06,
    "rotation": 0.03,
    "administration": 0.03,
    "limits": 0.025,
    "concurrency": 0.03,
    "databases": 0.03,
    "schedules": 0.03,
    "reruns": 0.05,
    "remotes": 0.035,
    "cold records": 0.03,
    "retention": 0.02,
    "upkeep": 0.02,  # Cells archive, sweep and sequence as embedded ones do, in small portions.
}
"""Each with its share of the seeds."""
NEEDS = {
    "groups": ("company",),
    "cold records": ("archive", "ledger"),
    "retention": ("archive", "ledger"),
    "administration": ("ledger",),
    "upkeep": ("archive", "ledger"),
}

OF_MESSAGES = {
    "lost request": 0.3,
    "lost reply": 0.4,
    "late write": 0.4,
    "latency": 0.3,
    "stall": 0.25,
    "lost message": 0.6,
    "late message": 0.6,
    "repeated message": 0.6,
}
OF_PROCESSES = {
    "crash": 0.7,
    "freeze": 0.4,
    "drain": 0.2,
    "partition": 0.2,
    "cut from store": 0.2,
    "outage": 0.12,
    "compaction": 0.12,
    "skew": 0.12,
    "quota": 0.12,
}
DAMAGE = "damaged snapshot"
WORKER_DEATH = "worker death"
UNLOADABLE = "unloadable worker"
FAULTS = {**OF_MESSAGES, **OF_PROCESSES, DAMAGE: 0.5, WORKER_DEATH: 0.4, UNLOADABLE: 0.4}

SIGNS = {
    **dict.fromkeys((*NODE_TYPES.types, "approved call", "timer"), ("large",)),
    "compensate": ("compensation", "effects"),
    "held": ("holds", "effects"),
    **{fault: (fault, "effects", "placement") for fault in FAULTS},
    DAMAGE: ("snapshots", DAMAGE),
    UNLOADABLE: (UNLOADABLE, "effects", "holds"),
    "unstarted step": (UNLOADABLE, "effects", "holds"),
    "takeover": ("crash",),
    "shared transaction": ("groups", "effects"),
    "zone": ("expressions", "timeouts"),
    "finally": ("finally",),
    "cancel": ("meddling",),
    "pause": ("meddling",),
    "migrate": ("migrations",),
    "snapshot": ("snapshots",),
    "trim": ("snapshots",),
    "tampered bundle": ("tampering",),
    "rotation": ("rotation",),
    "renewal": ("rotation",),
    "admin record": ("administration",),
    "limited call": ("limits",),
    "limited run": ("concurrency",),
    "statement": ("databases",),
    "scheduled run": ("schedules",),
    "reused step": ("reruns",),
    "inherited key": ("reruns", "effects"),
    "remote child": ("remotes",),
    "notice": ("remotes",),
    "cold run": ("cold records",),
    "deleted run": ("retention",),
}
"""What a seed counts when a part of the simulation has done its work, and the features that lead to it."""


def draw(seed, named=()):
    """With any `named`, those are on, and no other feature is. Further faults are drawn as usual."""
    random = Random(f"features {seed}")
    shares = FAULTS if named else FEATURES | FAULTS
    on = {*named, *(name for name, share in shares.items() if random.random() < share)}
    if on.isdisjoint(("crash", "freeze")):
        on.add("crash")
    return frozenset(on.union(*(NEEDS.get(name, ()) for name in on)))
