"""What a process offers to others: its listening sockets, and a way to run code through a pickle."""

import ipaddress

import psutil

NO_PICKLES = """
import pickle, sys
from unittest.mock import patch

def refuse(*arguments, **options):
    raise AssertionError("a pickle was loaded")

pickle.load = pickle.loads = refuse
patch("multiprocessing.reduction.ForkingPickler.loads", refuse).start()
patch("torch.distributed.distributed_c10d._tensor_to_object", refuse).start()
sys.addaudithook(lambda event, _: event == "pickle.find_class" and refuse())
"""
"""A program after which no pickle loads. The hook sees those that hold an object, whichever reader has them."""


def listening(pid=None):
    """The addresses at which a process listens."""
    sockets = psutil.Process(pid).net_connections()
    return [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]


def beyond_loopback(addresses):
    return [each for each in addresses if not ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback]
