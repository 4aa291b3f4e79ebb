"""Containers, pods and namespaces by the names that people know, on a made-up host."""

import json
import os
from types import SimpleNamespace

import pytest

from pktrace.kernel import containers, namespaces
from pktrace.kernel.containers import Identity, from_cgroup
from pktrace.kernel.host import read_text
from pktrace.kernel.namespaces import Directory

DOCKER, PODMAN, APP, PAUSE, STRANGER = (digits * 32 for digits in ("d0", "b1", "a2", "c3", "e4"))
UID, STATIC_UID = "0f3c1a52-7b1e-4c55-9d0a-3e5f6a7b8c9d", "9b" * 16
POD_SLICE = f"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{UID.replace('-', '_')}.slice"
IN_POD = Identity(APP, "nginx", "shop/web-0")


class Host:
    """A folder that stands for /. A namespace is a file there, and its inode the file's."""

    def __init__(self, root):
        self.root = root

    def path(self, path):
        return path if path.startswith(str(self.root)) else f"{self.root}/{path}"

    def write(self, path, text=""):
        os.makedirs(os.path.dirname(self.path(path)), exist_ok=True)
        with open(self.path(path), "w") as file:
            file.write(text)

    def link(self, path, namespace):
        os.makedirs(os.path.dirname(self.path(path)), exist_ok=True)
        os.symlink(self.path(f"/namespaces/{namespace}"), self.path(path))

    def process(self, pid, namespace, cgroup):
        self.write(f"/namespaces/{namespace}")
        self.write(f"/proc/{pid}/cgroup", f"0::{cgroup}\n")
        self.link(f"/proc/{pid}/ns/net", namespace)

    def inode(self, namespace):
        return os.stat(self.path(f"/namespaces/{namespace}")).st_ino


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    made = Host(tmp_path)
    moved = {
        "stat": lambda path: os.stat(made.path(path)),
        "listdir": lambda path: os.listdir(made.path(path)),
    }
    for module in (containers, namespaces):
        monkeypatch.setattr(module, "os", SimpleNamespace(**{**vars(os), **moved}))
    monkeypatch.setattr(containers, "read_text", lambda path: read_text(made.path(path)))
    made.write(f"/var/lib/docker/containers/{DOCKER}/config.v2.json", '{"Name": "/db"}')
    made.write(containers.PODMAN_CONTAINERS, json.dumps([{"id": PODMAN, "names": ["cache"]}]))
    made.write(f"/var/log/containers/web-0_shop_nginx-{APP}.log")
    made.write(f"/var/log/pods/shop_web-0_{UID}/0.log")
    made.write(f"/var/log/pods/kube-system_etcd-node1_{STATIC_UID}/0.log")
    made.process(1, "host", "/init.scope")
    made.process(100, "docker", f"/system.slice/docker-{DOCKER}.scope")
    made.process(200, "pod", f"{POD_SLICE}/cri-containerd-{PAUSE}.scope")
    made.process(201, "pod", f"{POD_SLICE}/cri-containerd-{APP}.scope")
    made.process(300, "router", "/user.slice")
    made.link("/proc/thread-self/ns/net", "host")
    made.link("/run/netns/router", "router")
    made.link("/run/netns/cni-5d1c", "pod")
    return made


@pytest.mark.parametrize(
    ("cgroup", "expected"),
    [
        ("0::/user.slice/user-1000.slice/session-3.scope", Identity()),
        (f"0::/system.slice/docker-{DOCKER}.scope", Identity(DOCKER, "db")),
        (f"12:pids:/docker/{DOCKER}\n1:name=systemd:/docker/{DOCKER}\n0::/", Identity(DOCKER, "db")),
        (f"0::/system.slice/docker-{STRANGER}.scope", Identity(STRANGER)),
        (f"0::/machine.slice/libpod-{PODMAN}.scope/container", Identity(PODMAN, "cache")),
        (f"0::/machine.slice/libpod-conmon-{PODMAN}.scope", Identity()),
        (f"0::{POD_SLICE}/cri-containerd-{APP}.scope", IN_POD),
        (f"0::{POD_SLICE}/crio-{APP}.scope", IN_POD),
        (f"0::/kubepods/besteffort/pod{UID}/{APP}", IN_POD),
        (f"0::/system.slice/docker-{DOCKER}.scope{POD_SLICE}/cri-containerd-{APP}.scope", IN_POD),
        (f"0::/kubepods/pod{STATIC_UID}/{PAUSE}", Identity(PAUSE, "", "kube-system/etcd-node1")),
        (f"0::/kubepods/pod{'7' * 32}/{PAUSE}", Identity(PAUSE, "", "pod-77777777")),
        ("0::/lxc.payload.mail/init.scope", Identity(container="mail")),
        ("0::/machine.slice/machine-my\\x2dbox.scope/payload", Identity(container="my-box")),
    ],
    ids=range(14),
)
def test_a_cgroup_tells_the_container_and_the_pod(cgroup, expected):
    assert from_cgroup(cgroup + "\n") == expected


@pytest.mark.parametrize("text", ["", "{", "[]", "null", '{"name": 1}'])
def test_a_runtimes_damaged_file_leaves_the_id(host, text):
    host.write(containers.DOCKER_CONFIG.format(DOCKER), text)
    host.write(containers.PODMAN_CONTAINERS, text)
    assert containers.identify(100).name() == DOCKER[:12]


def test_a_namespace_has_the_name_that_says_most(host):
    names = {each: Directory().name(host.inode(each)) for each in ("host", "router", "docker", "pod")}
    assert names == {"host": None, "router": "router", "docker": "db", "pod": "shop/web-0"}


@pytest.mark.parametrize(
    ("kind", "text", "namespace"),
    [
        ("netns", "router", "router"),
        ("netns", "/run/netns/router", "router"),
        ("netns", "/proc/100/ns/net", "docker"),
        ("netns", "100", "docker"),
        ("netns", "db", "docker"),
        ("netns", "shop/web-0", "pod"),
        ("netns", "absent", None),
        ("netns", "/run/netns/absent", None),
        ("container", "db", "docker"),
        ("container", DOCKER[:12], "docker"),
        ("container", "nginx", "pod"),
        ("container", "d0", None),
        ("container", "router", None),
        ("container", "web-0", None),
        ("pod", "web-0", "pod"),
        ("pod", "shop/web-0", "pod"),
        ("pod", "other/web-0", None),
        ("pod", "db", None),
    ],
)
def test_a_filter_finds_a_namespace(host, kind, text, namespace):
    assert Directory().find(kind, text) == ({host.inode(namespace)} if namespace else set())


@pytest.mark.parametrize("text", ["4026532201", "inode:4026532201"])
def test_an_inode_stands_for_itself(text):
    assert Directory().find("netns", text) == {4026532201}


def test_each_name_of_a_filter_has_its_bit(host):
    wanted = [("netns", "router"), ("pod", "absent"), ("container", "db"), ("netns", "300")]
    assert Directory().sets(wanted) == {host.inode("router"): 0b1001, host.inode("docker"): 0b100}


def test_a_pod_does_not_take_in_the_host_through_its_monitor(host):
    """CRI-O keeps conmon in the pod's cgroup and in the host's namespace."""
    host.process(199, "host", f"{POD_SLICE}/crio-conmon-{APP}.scope")
    assert Directory().find("pod", "web-0") == {host.inode("pod")}


def test_a_namespace_with_two_names_is_found_by_both(host):
    host.link("/run/netns/second", "router")
    assert (
        Directory().find("netns", "second") == Directory().find("netns", "router") == {host.inode("router")}
    )


def test_a_link_that_a_stopped_container_left_is_no_namespace(host):
    host.link("/run/netns/stale", "gone")
    assert Directory().find("netns", "stale") == set()


def test_a_pid_that_does_not_exist_is_no_namespace():
    assert Directory().find("netns", "4242") == set()


def test_host_is_the_hosts_own_namespace_unless_another_is_called_so(host, monkeypatch):
    own = host.inode("host")
    host.write("/proc/1/ns/pid")
    monkeypatch.setattr(namespaces, "_FIRST_PID_NAMESPACE", os.stat(host.path("/proc/1/ns/pid")).st_ino)
    assert (Directory().find("netns", "host"), Directory().spoken(own)) == ({own}, "host")
    assert Directory().find("container", "host") == set()

    host.link("/run/netns/host", "router")
    assert (Directory().find("netns", "host"), Directory().spoken(own)) == ({host.inode("router")}, str(own))
