"""A running cell: it joins the mesh, and joins again whenever its lease is lost."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Self

from msgspec.structs import replace

from cellmesh.cell.config import Config
from cellmesh.cell.home import level_keys, service_folder
from cellmesh.cell.home.folder import Home
from cellmesh.cell.remotes.gateway import Gateway
from cellmesh.cell.remotes.sweep import Sweep
from cellmesh.cell.runtime import access, recovery
from cellmesh.cell.runtime.host import CellHost, introduction
from cellmesh.cell.runtime.interruptible import Interruptible
from cellmesh.cell.runtime.lease_session import BackgroundTask, LeaseSession
from cellmesh.cell.runtime.membership import LeaseCounts, Membership
from cellmesh.cell.worker.members import Member
from cellmesh.cell.worker.skills import Skills
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.coordinator.driver.coordinator import OwnedRun
from cellmesh.coordinator.runs import marker, starts
from cellmesh.coordinator.runs.starts import NewRun
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.executors.effects.config import load_secrets
from cellmesh.executors.effects.providers import providers
from cellmesh.executors.effects.secrets import with_earlier
from cellmesh.executors.effects.services.provider import built_in_offers
from cellmesh.executors.functions.descriptions import Description
from cellmesh.executors.machine import EffectKind
from cellmesh.journal.certificates import Identity, Untrusted
from cellmesh.journal.signers import Signer
from cellmesh.journal.store.contract import Full

EMBEDDED = "local"
ROOT_POLL_SECONDS = 0.25

log = logging.getLogger("cellmesh")


def embedded_identity(home: Home, config: Config) -> Identity:
    """A process that holds the root key can read and certify anything, so it clears itself for everything."""
    if not home.root_key_file.exists():
        return home.cell_identity(config.name or EMBEDDED, config.topology, config.clearance)
    clearance = config.clearance or home.trust().levels[-1]
    return home.cell_identity(config.name or EMBEDDED, config.topology or {}, clearance)


class Cell:
    def __init__(
        self,
        home: Home,
        config: Config,
        storage: Storage,
        identity: Identity,
        skills: Skills | None = None,
        *,
        adopt: bool = True,
        url: str | None = None,
        background_tasks: Sequence[BackgroundTask] = (),
        tenant: str = DEFAULT_TENANT,
    ) -> None:
        """Without `adopt` the cell takes no run but those that it is told to `want`, and their children.

        With a `url` it serves its peers, and must be given their requests through `session.peer_server`.
        Skills and models that have no `allow` rules serve `tenant` alone.
        """
        storage.trust.check(identity.certificate_bytes)  # First, since a revoked cell lacks level keys too.
        storage.keyring.require_up_to(identity.certificate.clearance)
        storage.signer = lambda: Signer.of_cell(self.identity)
        config = config.brought_by(tenant)
        self.config, self.storage, self.identity = config, storage, identity
        self._adopt, self._tenant = adopt, tenant
        self.skills = skills or Skills()
        self._wanted: set[str] = set()
        self.secrets = dict(load_secrets(config))
        """One map for all that use or hide them, which `take_secrets` changes."""
        self._host = CellHost(storage, identity, home, config, self.secrets)
        self._host.services.identified = self._advertise_folder
        self.providers = providers(config, self._host)
        self.gateway = Gateway(storage, config.remotes, self.secrets)
        self.sweep = Sweep(storage, self.gateway)
        self._given_tasks = background_tasks
        self._tasks_changed, self._keys_changed = asyncio.Event(), asyncio.Event()
        self._background_tasks: list[BackgroundTask] = [
            self._perform_given_tasks,
            self.sweep.keep_following,
            self._follow_marks,
            self._follow_keys,
            self._follow_folder,
        ]
        self.member = Member(
            name=identity.name,
            certificate=identity.certificate_bytes,
            url=url,
            sign_in_url=config.api.sign_in.url,
            limits=config.limits(),
            gpu=config.gpu,
            models=frozenset(config.model),
            data=frozenset(config.data),
            cost=config.cost,
            slots=config.slots,
        )
        self.session: LeaseSession | None = None
        """None while the cell has no lease."""
        self.leases = LeaseCounts()
        """Over all of its terms."""
        self.draining = False
        self.stopped = asyncio.Event()
        """It will not join again. Leaving `running` raises the cause, if there is one."""
        self._cause: BaseException | None = None
        self._depending: set[Interruptible] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """On the way out, runs that have not ended are left for any cell to resume."""
        self._offer(await self.skills.loaded())
        await self._await_root()
        await self._introduce()
        staying = asyncio.create_task(self._stay(await self._join()))
        staying.add_done_callback(self._stop)
        await asyncio.sleep(0)
        try:
            yield self
        finally:
            try:
                self.draining = True
                if self.session is not None:
                    await self.session.drain()
            finally:
                staying.cancel()
                await asyncio.wait([staying])
                await self.gateway.aclose()
                for provider in self.providers.values():
                    await provider.close()
            if not staying.cancelled():
                staying.result()

    def unless_failed(self) -> Interruptible:
        """Cuts its block short with the cause of the cell's failure, since its runs may then never end."""
        block = Interruptible(self._depending)
        if self._cause is not None:
            asyncio.get_running_loop().call_soon(block.interrupt, self._cause)
        return block

    async def begin(self, new: NewRun) -> bool:
        """Make a run. False if it exists already."""
        if not self._adopt:
            self._wanted.add(new.summary.id)
        if self.session is None:
            return await starts.submit(self.storage, new)
        return await self.session.coordinator.begin(new)

    def want(self, run: str) -> None:
        """Take this run and its children whenever they have no coordinator."""
        if not self._adopt:
            self._wanted.add(run)
        if self.session is not None:
            self.session.coordinator.consider(run)
            if not self._adopt:
                self.session.scanner.sweep_soon()

    def owned_run(self, run: str) -> OwnedRun | None:
        return None if self.session is None else self.session.coordinator.owned_runs.get(run)

    def take_identity(self, identity: Identity) -> None:
        """Sign with it from now on. It must be for the same name, topology and clearance."""
        self.identity = identity
        self.member = replace(self.member, certificate=identity.certificate_bytes)
        self._keys_changed.set()

    def take_secrets(self, secrets: Mapping[str, str]) -> list[str]:
        """Use these values from now on, and go on hiding the earlier ones. Gives the names that changed."""
        changed = [name for name, value in secrets.items() if value != self.secrets[name]]
        self.secrets.update(with_earlier(secrets, self.secrets))
        if self.session is not None:
            self.session.worker.recorder.learn_secrets()
        if self.skills.pool is not None:
            self.skills.pool.take_secrets(secrets, self.secrets)
        return changed

    def replace_tasks(self, background_tasks: Sequence[BackgroundTask]) -> None:
        """Cancel those that it was given, and run these."""
        self._given_tasks = background_tasks
        self._tasks_changed.set()

    def _offer(self, skills: Mapping[str, Description]) -> None:
        offers = [f"{kind}:{name}" for kind, each in self.providers.items() for name in each.offers()]
        built_in = sorted(built_in_offers(self.config).intersection(offers))
        folder = self._host.services.identify(create=self.member.url is not None) if built_in else None
        self.member = replace(
            self.member,
            folders=dict.fromkeys(built_in, folder),
            offers=frozenset([*offers, *(f"{EffectKind.SKILL}:{name}" for name in skills)]),
            parameters={name: each.parameters for name, each in skills.items()},
            code=self.skills.code(),
            access=access.published(self.config, skills, self._tenant),
        )
        for name in sorted(self.config.skill_policy.limits.keys() - skills):
            log.warning("`skill_policy.limits` names %r, but this cell has no such skill", name)

    def _stop(self, staying: asyncio.Task[None]) -> None:
        self._cause = None if staying.cancelled() else staying.exception()
        if self._cause is not None:
            for block in list(self._depending):
                block.interrupt(self._cause)
        self.stopped.set()

    def _wants(self, run: Summary) -> bool | None:
        """None leaves it to the ranking of eligible cells."""
        if run.id in self._wanted or run.root in self._wanted:
            return True
        return None if self._adopt else False

    async def _await_root(self) -> None:
        """Until every live cell knows the roots of the certificates that this one will sign with."""
        store, trust, told = self.storage.store, self.storage.trust, None
        ledger = self.storage.ledger_key() if self.member.url and len(trust.roots) > 1 else None
        for identity in filter(None, (self.identity, ledger)):
            while obstacle := await level_keys.root_obstacle(store, trust, identity):
                if obstacle != told:
                    log.warning("the certificate of %r has to wait: %s", identity.name, told := obstacle)
                await asyncio.sleep(ROOT_POLL_SECONDS)

    async def _introduce(self) -> None:
        identity = self.identity
        await self.storage.store.commit([introduction(identity), access.record(self.member, self._tenant)])
        self._host.identity = identity

    async def _perform_given_tasks(self, *_: object) -> None:
        while (session := self.session) is not None:
            self._tasks_changed.clear()
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(session.perform(each)) for each in self._given_tasks]
                await self._tasks_changed.wait()
                for task in tasks:
                    task.cancel()

    async def _follow_marks(self, storage: Storage, _: object) -> None:
        """What the cell knows of its runs is wrong after a restore, so it drops them and joins again."""
        await storage.marks.follow()
        if self.session is not None:
            self.session.membership.lost.set()

    def _advertise_folder(self, folder: service_folder.FolderId | None) -> None:
        if (folders := dict.fromkeys(self.member.folders, folder)) != self.member.folders:
            self.member = replace(self.member, folders=folders)
            if self.session is not None:
                self.session.membership.publish(replace(self.session.membership.member, folders=folders))

    async def _follow_folder(self, storage: Storage, _: object) -> None:
        """An embedded cell that is alone has no choice of cell, and is spared the watch."""
        session = self.session
        if session is not None and self.member.folders and (self.member.url or session.roster.peers()):
            async with aclosing(storage.store.watch(service_folder.CLAIM)) as watch:
                async for changes in watch:
                    claim = service_folder.decode(changes.items.get(service_folder.CLAIM))
                    # A backup may have been put into its folder, and claimed, while the cell was up.
                    self._host.services.identify(create=False)
                    session.dispatcher.rankings.prefer_folder(None if claim is None else claim.folder)

    async def _follow_keys(self, storage: Storage, _: object) -> None:
        """A rotation waits for what the cell says of its keys. Raises `Locked` if it has missed one."""
        changed = self._keys_changed
        storage.keyring.listeners.add(changed.set)
        try:
            while (session := self.session) is not None:
                changed.clear()
                identity = self.identity
                try:
                    storage.trust.check(identity.certificate_bytes)
                except Untrusted as error:  # It is revoked, so nothing that it signed would count.
                    self._cause = error
                    return session.membership.lost.set()
                storage.keyring.require_up_to(identity.certificate.clearance)
                session.membership.publish(self._with_keys(session.membership.member))
                if session.identity is not identity:
                    await session.take_identity(identity)
                if self._host.identity is not identity:
                    await retrying(self._introduce)
                    log.info("cell %s signs with its new certificate", identity.name)
                await changed.wait()
        finally:
            storage.keyring.listeners.discard(changed.set)

    def _with_keys(self, member: Member) -> Member:
        keyring, roots = self.storage.keyring, len(self.storage.trust.roots)
        return replace(
            member, level_keys=keyring.key_ids, level_generation=keyring.levels.generation, roots=roots
        )

    async def _join(self) -> LeaseSession:
        await marker.require_unmoved(self.storage.store)  # Or it would be taken for a restored one.
        if self.storage.require_original is not None:
            await self.storage.require_original()
        await recovery.before_joining(self.storage, self.identity.name)
        if self.member.folders:
            with suppress(Full):  # Its first step that needs the files does the same.
                await self._host.services.announce()
        identity = self.identity  # That of the member record, though another may come meanwhile.
        membership = await Membership.join(
            self.storage.store, self._with_keys(self.member), self.config.lease_ttl
        )
        membership.counts = self.leases
        try:
            session = LeaseSession(
                self.storage,
                identity,
                self.config,
                membership,
                self.providers,
                self.skills,
                self.secrets,
                self._wants,
                self.gateway,
                self._host.folder,
            )
            await marker.require_unmoved(self.storage.store)  # From now on a move sees this cell.
            await access.load(self.storage, session.dispatcher)
            await session.roster.load()
        except BaseException:
            await membership.leave()
            raise
        session.worker.recorder.learn_secrets()  # They may have changed meanwhile.
        self.session = session
        return session

    async def _stay(self, session: LeaseSession) -> None:
        while True:
            try:
                await session.serve(self._background_tasks)
            finally:
                self.session = None
            if self._cause is not None:
                raise self._cause
            if self.draining:
                return
            self.leases.lost += 1
            # A test's outage ends in this way.
            tell = log.info if self.storage.has_moved_clock else log.warning
            tell("cell %s lost its lease, dropped its runs and is joining again", self.identity.name)
            # etcd gives every lease a fresh start after an outage, and peers would wait for that to run out.
            await retrying(session.membership.revoke)
            session = await retrying(self._join)
            tell("cell %s has joined again", self.identity.name)
