"""Random documents of all fourteen node types, with what the referee needs to know of each node."""

from dataclasses import dataclass
from itertools import count

from cellmesh.dsl.load import DocumentError, load_data
from cellmesh.executors.registry import NODE_TYPES

BAIT = "${{ 1 / 0 }}"
"""Travels as data. If anything evaluated it, it would not arrive."""
CLASSIFIED = "confidential"
TOO_HIGH = "secret"
"""No step has this level."""
GUARDED = "guarded"
"""The prompt of an agent whose every call needs approval."""
REMOTE, REMOTE_WORKFLOW = "depot", "ship"
VOTERS = ("first", "second", "third")
EFFECTS = ("skill", "tool", "service_call", "agent")
NESTING = ("parallel", "climb", "subgraph")
INSTANT = ("conditional", "join", "gate", "contract")
PLAIN = (*INSTANT, "human_approval", "inbox", "consensus")


@dataclass
class Facts:
    """Of a node, or of a document's coordinator. Worked out apart from `placement/`, to check it."""

    region: str | None = None
    classified: bool = False
    told_secrets: bool = False
    """It reads a classified output. Its compensation does not."""
    holds_on_crash: bool = False
    compensated: bool = False
    has_finally: bool = False
    has_attributes: bool = False
    limit: dict | None = None
    """Its `metadata.concurrency`."""


class Author:
    """With `steady`, no outcome depends on time or on order, so faults must not change the output."""

    def __init__(self, random, features):
        self._random, self._features, self.steady = random, features, "steady" in features
        self._large = "large" in features
        self._numbers = count()
        self._workflows = {}
        self.loaded = {}
        """By digest."""
        self.facts = {}
        """By the name of a node or a workflow. No name is used twice."""

    def workflow(self, name):
        return self._workflows.get(name)

    def contract(self, name):
        return None

    def load(self, document):
        workflow = load_data(document, NODE_TYPES, self)
        self.loaded[workflow.digest] = workflow
        return workflow

    def documents(self):
        """One for each run that the seed begins with."""
        first = self._document()
        if "company" not in self._features:
            return [first]
        return [first, first if self._chance(0.5) else self._document()]

    def skills(self, name, number, **metadata):
        """A plain document, which calls a skill so many times at once."""
        ids = [f"skill{next(self._numbers)}" for _ in range(number)]
        node = {"type": "skill", "skill": "work", "input": {"script": "succeed"}}
        return self.plain(name, dict.fromkeys(ids, node), **metadata)

    def plain(self, name, nodes, edges=(), **metadata):
        """One that may run anywhere."""
        self.facts |= {each: Facts() for each in nodes}
        self.facts[name] = Facts(limit=metadata.get("concurrency"))
        document = {"cellmesh": 1, "metadata": {"name": name, **metadata}, "nodes": nodes, "edges": [*edges]}
        self._workflows[name] = self.load(document)
        return self._workflows[name]

    def _document(self, depth=0, region=None):
        while True:
            try:
                return self._draft(depth, region)
            except DocumentError as error:
                if "can never run" not in str(error):  # Edges are drawn blindly, and may exclude each other.
                    raise

    def _draft(self, depth, region):
        name = f"flow{next(self._numbers)}"
        metadata = {"name": name}
        if self._chance(0.2):
            metadata["attributes"] = {
                "bait": "${{ input.bait }}",
                "n": "${{ size(nodes) }}-${{ size(errors) }}",
            }
        if depth and "concurrency" in self._features:
            metadata["concurrency"] = {"limit": 1}
        if region is None and depth == 0 and self._with("placement", 0.15):
            region = self._random.choice(("eu", "us"))
            metadata["placement"] = {"topology": {"region": region}}
        if not self.steady and self._with("timeouts", 0.15):
            metadata["timeout"] = self._duration()
        whole = self.facts[name] = Facts(region, limit=metadata.get("concurrency"))
        whole.has_attributes = "attributes" in metadata
        graph = self._graph(depth, whole, top=True)
        metadata["output"] = graph.pop("output")
        metadata |= self._last_word(whole) | self._budget()
        self._workflows[name] = self.load({"cellmesh": 1, "metadata": metadata, **graph})
        return self._workflows[name]

    def _last_word(self, whole):
        metadata = {}
        if self._chance(0.15):
            metadata["defaults"] = {"retry": {"attempts": 2, "backoff": "500ms", "jitter": 0.5}}
            metadata["defaults"] |= {} if self.steady else {"timeout": "9s", "on_failure": "hold"}
        if self._with("finally", 0.8):
            name, told = f"skill{next(self._numbers)}", "${{ [run.status, run.error, run.cause] }}"
            self.facts[name] = Facts(whole.region, told_secrets=whole.classified)
            script = self._random.choice(("succeed", "succeed", "reject"))
            alert = {"type": "skill", "skill": "work", "input": {"script": script, "told": told}}
            metadata["finally"] = {"nodes": {name: alert}, "timeout": self._random.choice(("2s", "1m"))}
            whole.has_finally = True
        return metadata

    def _budget(self):
        """A steady one never runs out, although every attempt that is lost is charged 8,192 tokens."""
        tokens = 1_000_000 if self.steady else self._random.choice((4, 10, 10_000))
        budget = self._random.choice(({"tokens": tokens}, {"cost": tokens / 1e6}))
        return {"budget": budget} if self._random.random() < 0.3 else {}

    def _guarded(self, name):
        """Settings that give an agent more to call, and put people before each call."""
        chance = self._random
        if chance.random() < 0.4:
            return {}
        approve = {"calls": "*", "approvers": list(VOTERS), "quorum": chance.randint(1, 2)}
        approve |= {} if self.steady or chance.random() < 0.7 else {"timeout": "4s"}
        harm = 0 if self.steady or chance.random() < 0.8 else -1
        settings = {"prompt": GUARDED, "skills": ["work"], "approve": approve}
        settings |= {"gate": {"effects": {"customers": harm}}, "max_concurrency": chance.randint(1, 3)}
        if chance.random() < 0.3:
            child, inner = f"{name}-flow", f"{name}-agent"
            nodes = {inner: {"type": "agent", "model": "scripted", "prompt": inner}}
            self.plain(child, nodes, **self._budget())
            settings["workflows"] = [child]
        return settings

    def _compute(self, node):
        """Turns settings that were drawn into expressions, some of which give a time that has passed."""
        for key in ("delay", "timeout"):
            if key in node and self._with("expressions", 0.7):
                form = self._random.choice(("now + {}", "now.addDays(0, 'CET') + {}", "now - {}", "{}"))
                node[key] = "${{ " + form.format(f"duration('{node[key]}')") + " }}"
        if "quorum" in node and self._with("expressions", 0.5):
            node["quorum"] = f"${{{{ {node['quorum']} }}}}"
        if node["type"] == "gate" and self._with("expressions", 0.5):
            node["threshold"] = "${{ 0.1 }}"
        if node["type"] == "climb" and self._with("expressions", 0.6):
            node.setdefault("every", "50ms")
            del node["max_iterations"]
        if "retry" in node and self._with("expressions", 0.5):
            node["retry"] |= {"jitter": 1, "only": ["Transient", "timeout"]}

    def _with(self, feature, share):
        return feature in self._features and self._chance(share)

    def _chance(self, share):
        return self._random.random() < share

    def _duration(self):
        long = ("4s", "9s") if "slow" in self._features else ("200ms", "1s")
        return self._random.choice(("50ms", "500ms", "2s", *long))

    def _graph(self, depth, whole, top=False):
        random, nodes, edges = self._random, {}, []
        setter = top
        sizes = ((3, 6), (1, 3), (1, 3)) if self._large else ((2, 4), (1, 2))
        kinds = ("skill", "skill", *EFFECTS, *PLAIN, *(NESTING if depth + 1 < len(sizes) else ()))
        if "effects" in self._features:
            kinds = ("skill", "skill", "skill", "skill", "tool", "service_call")
        may_leave = "remotes" in self._features and whole.region is None
        for _ in range(random.randint(*sizes[depth])):
            remote = may_leave and self._chance(0.5)
            kind = "subgraph" if remote else random.choice(kinds)
            if len(nodes) >= 2 and "join" in kinds and not remote and self._chance(0.15):
                kind = "join"
            elif kind == "join" and len(nodes) < 2:
                kind = "skill"
            wanted = random.randint(2, 3) if kind == "join" else random.choice((0, 1, 1, 1, 2))
            sources = random.sample(list(nodes), min(wanted, len(nodes)))
            name = f"{kind}{next(self._numbers)}"
            into = [self._edge(source, nodes[source], name) for source in sources]
            self.facts[name] = Facts(whole.region)
            settings = self._remote() if remote else self._settings(kind, name, depth, whole)
            node = nodes[name] = {"type": kind, **settings}
            if kind == "skill" and into and into[0].get("case") is None and sources[0].startswith("skill"):
                node["input"]["seen"] = f"${{{{ nodes.?{sources[0]}.orValue(null) }}}}"
                source = self.facts[sources[0]]
                self.facts[name].told_secrets = source.classified or source.told_secrets
            if kind == "skill" and setter and self._chance(0.5):
                node["set"], setter = {"latest": "${{ 1 }}"}, False
            self._policies(name, node, whole)
            if kind == "subgraph" and "on_failure" in node and self._chance(0.5):
                node["output"] = "${{ output.missing }}"  # Held once its child has completed.
            self._compute(node)
            edges += into
        told = [name for name, node in nodes.items() if node["type"] not in ("human_approval", "join")]
        output = {name: f"${{{{ nodes.?{name}.orValue(null) }}}}" for name in told}
        return {"nodes": nodes, "edges": edges, "output": output or "nothing"}

    def _edge(self, source, node, target):
        edge = {"from": source, "to": target}
        if node["type"] == "conditional":
            edge["case"] = self._chance(0.7)
        elif node.get("input", {}).get("script") == "reject" and self._chance(0.8):
            edge["case"] = "error"
        elif "timeout" in node and self._chance(0.5):
            edge["case"] = "timeout"
        return edge

    def _effect(self, scripts=("succeed",)):
        script = self._random.choice(scripts)
        return {"script": script, "bait": "${{ input.bait }}", "large": self._chance(0.03)}

    def _settings(self, kind, name, depth, whole):
        random = self._random
        scripts = ("succeed",) * 6 + ("stumble", "stumble", "reject") + (() if self.steady else ("doubt",))
        agent = {"model": "scripted", "prompt": name}
        match kind:
            case "skill":
                which = random.choice(({"skill": "work"}, {"skill": "work", "code": "r2"}, {"skill": "rare"}))
                return {**which, "input": self._effect(scripts)}
            case "tool":
                return {"tool": "desk.act", "input": self._effect(scripts)}
            case "service_call":
                message = {"agent": "desk", "message": {"for": "anyone"}}
                return {"service": "messaging", "op": "send", "input": message}
            case "agent":
                return {**agent, "tools": ["desk.act"] * random.randint(0, 1), **self._guarded(name)}
            case "consensus":
                return {
                    "agents": {voter: {"type": "agent", **agent} for voter in VOTERS[:2]},
                    **self._budget(),
                }
            case "parallel" | "climb" | "subgraph":
                if whole.region is not None or not self._with("placement", 0.4):
                    return self._nested(kind, depth + 1, whole)
                return self._confined(kind, name, depth + 1, whole)
        return self._decision(kind, name)

    def _remote(self):
        random = self._random
        return {
            "remote": REMOTE,
            "workflow": REMOTE_WORKFLOW,
            "input": {"bait": "${{ input.bait }}", "script": random.choice(("succeed",) * 3 + ("reject",))},
            "relaunch": {"attempts": random.randint(1, 2), "backoff": self._duration()},
            "live_variables": ["stage"] * random.randint(0, 1),
            "child_status": random.choice(("ignore", "show")),
        }

    def _confined(self, kind, name, depth, whole):
        """A container or a child whose region binds all that is inside it."""
        region = self.facts[name].region = self._random.choice(("eu", "us"))
        settings = self._nested(kind, depth, inside := Facts(region))
        whole.classified |= inside.classified
        return {**settings, "placement": {"topology": {"region": region}}}

    def _nested(self, kind, depth, whole):
        random = self._random
        if kind == "subgraph":
            return {
                "workflow": self._document(depth, whole.region).name,
                "input": {"bait": "${{ input.bait }}"},
                "relaunch": {"attempts": random.randint(1, 2), "backoff": self._duration()},
                "live_variables": ["latest"] * random.randint(0, 1),
            }
        body = self._graph(depth, whole)
        if kind == "parallel":
            over = str(list(range(random.randint(0, 3))))
            tolerate = 0 if self.steady else random.randint(0, 1)
            return {"over": over, "body": body, "max_concurrency": random.randint(1, 3), "tolerate": tolerate}
        pause = {"every": self._duration()} if self._chance(0.3) else {}
        body["output"] = "${{ state + 1 }}"
        return {
            "state": 0,
            "until": "state >= 2",
            "max_iterations": 3,
            "body": body,
            **pause,
            **self._budget(),
        }

    def _decision(self, kind, name):
        random = self._random
        match kind:
            case "conditional":
                return {"if": random.choice(("size(input.bait) > 1",) * 3 + ("input.bait == ''",))}
            case "join" if self.steady or self._chance(0.3):
                return {"strategy": "all"}
            case "join":
                race = random.choice(({"strategy": "any"}, {"strategy": "quorum", "count": 2}))
                return {**race, "rest": random.choice(("finish", "cancel"))}
            case "gate":
                return {"effects": {"customers": 0.5 if self.steady or self._chance(0.8) else -0.5}}
            case "contract":
                check = "has(input.bait)" if self.steady or self._chance(0.8) else "!has(input.bait)"
                return {"clauses": [{"name": "terms", "check": check}]}
            case "human_approval":
                return {"approvers": list(VOTERS), "quorum": random.randint(1, 2)}
        if self._chance(0.4):
            return {"link": True}
        return {"agent": "desk", "match": f"message['for'] == '{name if self.steady else 'anyone'}'"}

    def _policies(self, name, node, whole):
        random, facts, kind = self._random, self.facts[name], node["type"]
        acts = kind in EFFECTS
        if node.get("input", {}).get("script") == "stumble" or self._chance(0.2):
            node["retry"] = {"attempts": random.randint(2, 3), "backoff": self._duration()}
        if self._chance(0.1):
            node["delay"] = self._duration()
        if self._with("holds", 0.4):
            node["on_failure"] = "hold"
        if acts and self._with("holds", 0.8):
            node["on_crash"], facts.holds_on_crash = "hold", True
        if acts and self._with("compensation", 0.8):
            undo = self._effect(("succeed", "succeed", "stumble"))
            node["compensate"], facts.compensated = {"type": "skill", "skill": "work", "input": undo}, True
        if acts and self._with("placement", 0.8):
            if facts.region is None and self._chance(0.6):
                facts.region = random.choice(("eu", "us"))
                node["placement"] = {"topology": {"region": facts.region}}
            else:
                node["placement"], facts.classified, whole.classified = {"clearance": CLASSIFIED}, True, True
        if not self.steady and kind not in INSTANT and self._with("timeouts", 0.7):
            node["timeout"] = random.choice(("50ms", "200ms", self._duration()))
            if kind in ("skill", "tool"):
                node["input"]["hangs"] = self._chance(0.5)
            if kind in (*NESTING, *EFFECTS) and self._chance(0.6):
                node["retry"] = {"attempts": random.randint(2, 3), "backoff": "50ms"}
        if kind in ("human_approval", "inbox") and self._chance(0.2):
            node["remind"] = {
                "after": "2s",
                "do": {"type": "skill", "skill": "work", "input": self._effect()},
            }
