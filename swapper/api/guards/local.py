"""Telling a program on swapper's own machine from everybody else."""

import ipaddress

from starlette.requests import HTTPConnection


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_from_own_machine(request: HTTPConnection) -> bool:
    """Whether it comes from a program here, and not through a proxy or from another site's page."""
    if request.client is None:  # it has left already
        return False
    headers = request.headers
    is_passed_on = any(name in headers for name in ("forwarded", "x-forwarded-for", "x-real-ip"))
    origin = headers.get("origin")
    is_from_page = origin is not None and origin.partition("://")[2] != headers.get("host")
    return is_loopback(request.client.host) and not is_passed_on and not is_from_page
