import subprocess
from pathlib import Path


def test_the_perl_client_and_a_modern_one_share_tuples(server, modern):
    modern.insert("users", [100, "new@example.org", 1, 5, -2])
    script = Path(__file__).with_name("old_client.pl")
    subprocess.run(["perl", script, server.addresses["legacy"]], check=True, timeout=120)
    users = [[1, "joann@example.net", 21, 2**40 - 1, 2], [2, "bob@example.org", 10, 6, 0]]
    assert sorted(modern.select("users").data) == users
    assert modern.select("users", "bob@example.org", index="email").data == users[1:]
    assert modern.select("plain").data == [[5, "text", "A\0\0\0"]]
