"""Turns `allow_hosts` into Squid's access rules."""

import re
from contextlib import suppress
from ipaddress import IPv4Network

HOST = re.compile(r"(\*\.)?([A-Za-z0-9.-]+)(?::(\d{1,5}))?")
PRIVATE_V4 = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
    *("172.16.0.0/12", "192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3"),
)
PRIVATE_V6 = ("::/127", "64:ff9b:1::/48", "fc00::/7", "fe80::/10", "fec0::/10", "ff00::/8")


def rules(hosts: list[str]) -> str:
    lines, names = [], []
    for index, host in enumerate(hosts):
        if not (match := HOST.fullmatch(host)):
            raise SystemExit(f"allow_hosts: {host!r} should be a host with an optional port.")
        wildcard, name, port = match.groups()
        pattern = (r".+\." if wildcard else "") + name.replace(".", r"\.")
        names.append(name)
        lines += [
            # With -n, and with the name tested first, no other name is ever sent to DNS.
            f"acl host{index} dstdom_regex -n -i ^{pattern}$",
            f"acl port{index} port {port or '80 443'}",
            f"http_access allow host{index} port{index} resolves !private",
        ]
    return "\n".join([*(f"acl private dst {block}" for block in closed_blocks(names)), *lines, ""])


def closed_blocks(listed: list[str]) -> list[str]:
    """The private addresses but those listed. A name with even one such address is refused."""
    blocks = [IPv4Network(block) for block in PRIVATE_V4]
    for name in listed:
        with suppress(ValueError):  # It is no address.
            hole = IPv4Network(name)
            blocks = [
                part
                for block in blocks
                for part in (block.address_exclude(hole) if hole.subnet_of(block) else [block])
            ]
    return [*map(str, blocks), *PRIVATE_V6]
