"""The detached router. It inherits the home's router lock, and the listening socket that its argument names."""

import socket
import sys

from anvil_serving.gateway.server import run
from anvil_serving.gateway.store import Store
from anvil_serving.home import Home

run(Store(Home.locate()), socket.socket(fileno=int(sys.argv[1])))
