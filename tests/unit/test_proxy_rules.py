"""The proxy's list of closed addresses, as arithmetic. Nothing here opens a connection."""

import runpy
from ipaddress import ip_address, ip_network

import pytest

from cellblock.backends.docker.image import SOURCES

proxy = runpy.run_path(str(SOURCES / "proxy/rules.py"))


def is_closed(address, listed):
    return any(ip_address(address) in ip_network(block) for block in proxy["closed_blocks"](listed))


@pytest.mark.parametrize(
    "address", ["0.0.0.0", "10.1.2.3", "100.64.0.1", "127.0.0.1", "169.254.7.7", "::1", "fe80::1"]
)
def test_private_and_link_local_addresses_are_closed(address):
    assert is_closed(address, ["example.org"])


def test_listing_an_address_opens_it_and_not_its_neighbours():
    closed = [is_closed(f"10.0.0.{n}", ["10.0.0.5", "10.0.0.7"]) for n in range(4, 9)]
    assert closed == [True, False, True, False, True]


@pytest.mark.parametrize("host", ["*", "a|b", "a.example\n", "10.0.0.0/8"])
def test_a_host_cannot_add_to_squids_configuration(host):
    with pytest.raises(SystemExit, match="should be a host"):
        proxy["rules"]([host])
