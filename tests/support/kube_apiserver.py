"""Posts objects to a new kube-apiserver as a strict dry run, and prints each one's status, message and warning.

Its arguments are the folder of the programs and a JSON file. Run it as the first process of new network and pid
namespaces: it takes fixed ports of loopback, and leaves the servers for the kernel to end.
"""

import http.client
import json
import os
import secrets
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

PATHS = {"Service": "/api/v1/namespaces/default/services", "Job": "/apis/batch/v1/namespaces/default/jobs"}
TOKEN = secrets.token_hex()


def start(programs):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-m", "PEM", "-N", "", "-f", "key"], check=True)
    Path("tokens").write_text(f"{TOKEN},tester,1,system:masters\n")
    flags = """
        --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --cert-dir=certs
        --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 --token-auth-file=tokens
        --service-account-issuer=test --service-account-key-file=key --service-account-signing-key-file=key
    """
    commands = [f"{programs}/etcd"], [f"{programs}/kube-apiserver", *flags.split()]
    environment = os.environ | {"ETCD_UNSUPPORTED_ARCH": "arm64"} if os.uname().machine == "aarch64" else None
    return [subprocess.Popen(command, stdout=sys.stderr, env=environment) for command in commands]


def ask(method, path, body=None):
    context = ssl.create_default_context(cafile="certs/apiserver.crt")
    connection = http.client.HTTPSConnection("127.0.0.1", 6443, context=context)
    connection.request(method, path, body, {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"})
    return connection.getresponse()


def is_ready():
    with suppress(OSError):
        return all(ask("GET", path).status == 200 for path in ("/readyz", "/api/v1/namespaces/default"))
    return False


def post(each):
    answer = ask("POST", f"{PATHS[each['kind']]}?dryRun=All&fieldValidation=Strict", json.dumps(each))
    return answer.status, json.load(answer).get("message"), answer.getheader("Warning")


if __name__ == "__main__":
    assert os.getpid() == 1, "it needs namespaces of its own"
    servers = start(sys.argv[1])
    while not is_ready():
        assert all(server.poll() is None for server in servers), "a server has ended"
        time.sleep(0.2)
    print(json.dumps([post(each) for each in json.loads(Path(sys.argv[2]).read_text())]))
