"""The least that a Python client can spend on a chunk: it reads each with its arrival time, and parses nothing."""

import json
import select
import socket
import time

_SO_TIMESTAMPNS = 35
_ROUND_S = 0.002


def microseconds_a_chunk(port, streams, requests, tokens):
    messages = [{"role": "user", "content": "word " * 128}]
    body = json.dumps({"model": "pacer", "stream": True, "max_tokens": tokens, "messages": messages}).encode()
    request = b"POST /v1/chat/completions HTTP/1.1\r\nhost: pacer\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    sockets = {sock.fileno(): sock for sock in (socket.create_connection(("127.0.0.1", port)) for _ in range(streams))}
    with select.epoll() as epoll:
        cpu, unsent, unfinished = time.process_time(), requests - streams, requests
        for sock in sockets.values():
            sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
            epoll.register(sock, select.EPOLLIN | select.EPOLLET)
            sock.sendall(request)
        while unfinished:
            began = time.monotonic()
            for descriptor, _ in epoll.poll():
                if sockets[descriptor].recvmsg(65536, 32)[0].endswith(b"0\r\n\r\n"):
                    unfinished -= 1
                    if unsent:
                        unsent -= 1
                        sockets[descriptor].sendall(request)
            time.sleep(max(_ROUND_S - (time.monotonic() - began), 0))
        cpu = time.process_time() - cpu
    for sock in sockets.values():
        sock.close()
    return cpu * 1e6 / (requests * tokens)
