import tempfile
from pathlib import Path

import pytest
import servers


@pytest.fixture(params=["tcp", "unix"])
def server(request):
    # Not tmp_path, which can be too long for a socket's address.
    with tempfile.TemporaryDirectory() as folder:
        listen = "127.0.0.1:0" if request.param == "tcp" else f"unix/:{folder}/iproto.sock"
        with servers.roundhouse(Path(folder), listen=listen) as running:
            yield running
