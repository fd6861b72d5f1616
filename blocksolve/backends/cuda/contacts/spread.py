"""Each world's own Jᵀ as right-hand sides, for a Schur complement. See spread.cu."""

from blocksolve.backends.cuda.contacts.rows import flatten
from blocksolve.backends.cuda.direct.schur import mix
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import WARP, cover, in_both_types, instance
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts

FILE = "contacts/spread.cu"
INSTANCES: dict[str, tuple[str, ...]] = {FILE: in_both_types("spread_contacts")}


def spread_contacts(device: Device, contacts: Contacts, out: Array, mixed: Array) -> None:
    (worlds, _, width), (groups, threads) = out.shape, cover(contacts.rows * WARP)
    kernel = device.kernel(FILE, instance("spread_contacts", out.dtype))
    device.fill_bytes(out)
    kernel(worlds * groups, threads, flatten(contacts), groups, out, width)
    mix(device, out, contacts.rows, mixed)
