"""Replacing and withdrawing keys."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import asdict

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.home.connect import LEDGER, existing_store, ledger_identity
from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.key_files import read_file
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import AsJson, Place
from cellmesh.journal.admin import Act
from cellmesh.journal.certificates import Certificate, Purpose, Untrusted
from cellmesh.journal.keys import public_from_text
from cellmesh.journal.revocations import parse as parse_revocation
from cellmesh.journal.store.contract import StoreError

if TYPE_CHECKING:
    from cellmesh.cell.home.level_rotation import Rotation

app = typer.Typer()

Whose = Annotated[Purpose, typer.Argument(metavar="cell|person|ledger|root", help="Whose key.")]
Name = Annotated[str | None, typer.Argument(metavar="NAME", help="Of the cell, pool or person.")]


class Rotated(StrEnum):
    CELL = "cell"
    PERSON = "person"
    LEDGER = "ledger"
    ROOT = "root"
    LEVEL = "level"


@command(app, Panel.MESH)
async def rotate(
    place: Place,
    what: Annotated[Rotated, typer.Argument(metavar="cell|person|ledger|root|level", help="Whose key.")],
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", help="Of the cell, pool, person or level. Default: every level."),
    ] = None,
    public: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new public key that was made elsewhere.")
    ] = None,
    destroy_retired: Annotated[
        bool,
        typer.Option(
            "--destroy-retired",
            help="Make no key, but destroy the earlier level keys, which old backups need.",
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Replace a key. What the old one signed still verifies."""
    from cellmesh.cell.home import rotation

    if what is Rotated.LEVEL:
        if public is not None:
            raise Invalid("a level's key is made in the root's home: leave out --public")
        return await _rotate_level(place, name, destroy_retired, as_json)
    if destroy_retired:
        raise Invalid(
            "--destroy-retired goes with `rotate level`: withdraw other keys with `cellmesh revoke`"
        )
    purpose = Purpose(what)
    home, name = place.home, _named(purpose, name)
    if purpose is Purpose.ROOT:
        if public is not None:
            raise Invalid("a new root key is made in its home: leave out --public")
        home.trust()
        async with home.locked():
            files = [home.root_public_file, *rotation.rotate_root(home)]
        advice = "Give the new root.pub to every cell and auditor, and then the new certificates."
    else:
        key = None if public is None else read_file(public, public_from_text)
        if public is not None and key is None:
            raise Invalid(f"there is no file {public}: give the .pub file of the new key")
        rotation.rotate(home, purpose, name, key)
        files = [home.file(purpose, name, ".cert")]
        advice = "Unless it is revoked, the old key counts until its certificate expires."
    output.answer(
        as_json,
        {"rotated": name, "purpose": purpose, "files": list(map(str, files))},
        *(f"Wrote {file}" for file in files),
        advice,
    )
    return None


async def _rotate_level(place: Place, level: str | None, destroy: bool, as_json: bool) -> None:
    from cellmesh.cell.home import level_rotation

    home = place.home
    if destroy and level is not None:
        raise Invalid("--destroy-retired is for all levels: leave out the name")
    home.root_key("rotate the level keys")
    async with existing_store(home, place.settings()), place.storage() as storage:
        if destroy:
            done = await level_rotation.destroy_retired(home, storage)
        else:
            done = await level_rotation.rotate(home, storage, level)
    if done.waiting or not destroy:
        advice = _level_advice(place, done)
    elif done.destroyed:
        advice = [
            f"Destroyed {output.count(len(done.destroyed), 'retired key')}: {', '.join(done.destroyed)}.",
            f"Replace every copy of {home.level_keys_file} and of the .cert files, which still have them.",
        ]
    else:
        advice = ["This home has no retired level key."]
    files = list(map(str, done.files))
    output.answer(
        as_json,
        {**asdict(done), "files": files},
        *(f"Wrote {file}" for file in files),
        *(f"cannot read {what}" for what in done.unreadable),
        *advice,
    )
    if done.waiting:
        raise typer.Exit(Exit.BAD)


def _level_advice(place: Place, done: "Rotation") -> list[str]:
    if done.waiting:
        return [
            f"Not finished: these cells lack the new level keys: {', '.join(done.waiting)}.",
            "Put each one's .cert file into its home, or stop it, and repeat this.",
        ]
    return [
        f"The level keys are new. Wrapped {output.count(done.rewrapped, 'data key')} anew. "
        f"Back up {place.home.level_keys_file}.",
        "Earlier backups stay readable until `cellmesh rotate level --destroy-retired`.",
    ]


async def _shut_out(place: Place, as_json: bool) -> list[str]:
    """Replace the level keys, which the holder of a revoked key has. Gives the cells that hold that up."""
    from cellmesh.cell.home import level_rotation

    async with place.storage() as storage:  # Anew, since a revoked root may have signed the level keys.
        before = storage.keyring.levels
        try:
            done = await level_rotation.rotate(place.home, storage, None)
        except StoreError as error:
            if storage.keyring.levels == before:
                raise
            output.note(f"The level keys are new, but `cellmesh rotate level` has to finish: {error}.")
            output.note(f"Back up {place.home.level_keys_file}.")
            return []
    if not as_json:
        output.say(*(f"cannot read {what}" for what in done.unreadable), *_level_advice(place, done))
    return done.waiting


@command(app, Panel.MESH)
async def revoke(
    place: Place,
    purpose: Whose,
    name: Name = None,
    retired: Annotated[bool, typer.Option("--retired", help="Only keys that have been replaced.")] = False,
    stolen: Annotated[
        bool, typer.Option("--stolen", help="Revoke a retired key or root although runs or cells rely on it.")
    ] = False,
    certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The key of this certificate instead.")
    ] = None,
    since: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE", min=0, help="The ledger's size when the key was last safe. Default: now."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Withdraw a name's keys or the earlier root keys, and rotate the level keys. Sealed runs stay good."""
    from cellmesh.cell.home import level_rotation, records, rotation, seals
    from cellmesh.cell.service import adoption
    from cellmesh.coordinator.ledger import admin_log, sequencer
    from cellmesh.coordinator.ledger.tiles import Tree
    from cellmesh.coordinator.lifecycle import retention_policy, revocations

    home, name = place.home, _named(purpose, name)
    home.root_key(f"revoke the key of {name!r}")
    withdrawn = _withdrawn(home, purpose, name, retired, certificate)
    files = [str(rotation.revocation_file(home, each.public)) for each in withdrawn]
    facts: dict[str, object] = {"revoked": name, "purpose": purpose, "files": files, "waiting": []}
    async with existing_store(home, place.settings()), place.storage() as storage:
        await storage.require_all_runs()  # Else it would replace the seals that recovery needs.
        earlier = await rotation.revoked_already(home, storage, withdrawn, since)
        rotates = purpose is not Purpose.LEDGER and not (
            earlier and level_rotation.has_replaced(home, storage, max(each.time for each in earlier))
        )
        if earlier and not rotates and (not storage.blobs.named or await seals.is_shared(home, storage)):
            facts |= {"place": max(each.place for each in earlier), "grants": adoption.Adopted(0, [])}
            output.answer(as_json, facts | {"changed": False}, "Already revoked. Nothing was changed.")
            return
        if (retired or purpose is Purpose.ROOT) and not stolen and since is None:
            await rotation.require_unused(storage, withdrawn)
        tree = Tree(storage, await sequencer.checkpoint(storage, ledger_identity(home)))
        size = tree.latest.size
        if since is not None and since > size:
            raise Invalid(f"--since {since} lies ahead: the ledger has {size} leaves")
        size = size if since is None else since
        await seals.keep(home, tree)
        revoked = [rotation.revoke(home, each, size)[0] for each in withdrawn]
        # First, so that no caller finds its grant gone in between.
        adopted = await adoption.outlast(storage, tree, storage.trust.knowing(revoked))
        # A key that was revoked before keeps its place, unless this one is earlier.
        places = [parse_revocation(body).place for body, _ in revoked]
        for each, at, signed in zip(withdrawn, places, revoked, strict=True):
            if await storage.store.get(revocations.key_of(signed)) is not None:
                continue
            detail = records.facts(each) | {"place": at}
            record = admin_log.signed(storage.signer(), Act.REVOKE, name, detail)
            effects = admin_log.Effects(keys=[revocations.key_of(signed)])
            await revocations.publish(storage, signed, *admin_log.writes(storage, record, effects=effects))
            records.save(home.records_folder, record)  # It comes back with the revocation after a restore.
        size = max(places)
        try:
            if storage.blobs.named:
                await seals.share(home, storage)
        except StoreError as error:
            output.note(f"The list of seals is not in the blob store, so repeat this later: {error}.")
        try:
            await retention_policy.read(storage)
        except Untrusted:
            output.note(f"A revoked root signed the retention policy: {retention_policy.SET_AGAIN}.")
    if not as_json:
        output.say(
            *(f"Wrote {file}" for file in files),
            f"Runs that were not sealed in the ledger's first {size:,} leaves cannot rely on it.",
            *[f"The root has signed in its place for {output.count(adopted.kept, 'item')} that it had set."]
            * bool(adopted.kept),
            *(f"The {each} counts no more: add it again if it is yours." for each in adopted.lapsed),
            "Give the file to your auditors, for `cellmesh verify --revocations`.",
        )
    waiting = await _shut_out(place, as_json) if rotates else []
    if as_json:
        output.emit(facts | {"place": size, "grants": adopted, "waiting": waiting, "changed": True})
    if waiting:
        raise typer.Exit(Exit.BAD)


def _withdrawn(
    home: Home, purpose: Purpose, name: str, retired: bool, file: Path | None
) -> list[Certificate]:
    from cellmesh.cell.home import rotation

    if file is None:
        return rotation.revocable(home, purpose, name, retired_only=retired)
    found = rotation.certificates_in(file)
    if any((each.purpose, each.name) != (purpose, name) for each in found):
        raise Invalid(f"{file} is not a certificate of the {purpose} {name!r}")
    return found


def _named(purpose: Purpose, name: str | None) -> str:
    name = name or {Purpose.ROOT: "root", Purpose.LEDGER: LEDGER}.get(purpose)
    if name is None:
        raise Invalid(f"say which {purpose}: give its name")
    return name
