"""Pure work that a seed would repeat at every load of a journal is done once."""

from functools import cache

from nacl.bindings import crypto_sign_open

from cellmesh.dsl.load import restore
from cellmesh.journal import encoding, sodium
from cellmesh.journal.keys import KEY_SIZE


def remembered():
    """Replacements, by the name of what each replaces."""
    sign, signed, workflows = sodium.sign, set(), {}

    def noted(message, secret):
        signature = sign(message, secret)
        signed.add((signature + message, secret[KEY_SIZE:]))
        return signature

    def checked(message, public):
        """What a key has just signed is valid. Anything else is verified."""
        if (message, public) not in signed:
            crypto_sign_open(message, public)

    def restored(name, sources, types, format):
        if (key := (name, format, *sorted(sources))) not in workflows:
            workflows[key] = restore(name, sources, types, format)
        return workflows[key]

    return {
        "cellmesh.journal.sodium.sign": noted,
        "cellmesh.journal.keys.crypto_sign_open": checked,
        "cellmesh.journal.encoding.decode": cache(encoding.decode),
        "cellmesh.coordinator.plans.restore": restored,
    }
