//! One OpenSearch node with default settings, whose data path is given.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::{Running, bare_command, free_port, http};

const NOBODY: u32 = 65534;

pub struct SearchNode {
    _process: Running,
    address: String,
    agent: ureq::Agent,
    _folder: TempDir,
}

impl SearchNode {
    /// `home` is an unpacked distribution, which is only read.
    pub fn start(home: &Path, data: &Path, scratch: &Path) -> Result<Self> {
        let folder = TempDir::with_prefix_in("search-", scratch)?;
        let (own, port) = (folder.path(), free_port()?);
        let (config, logs) = (own.join("config"), own.join("logs"));
        [&config, &logs, data].iter().try_for_each(fs::create_dir)?;
        fs::copy(home.join("config/log4j2.properties"), config.join("log4j2.properties"))?;
        let options = fs::read_to_string(home.join("config/jvm.options"))?;
        fs::write(
            config.join("jvm.options"),
            options.replace("logs/", &format!("{}/", logs.display())),
        )?;
        let settings = format!(
            "network.host: 127.0.0.1\nhttp.port: {port}\ntransport.port: {}\ndiscovery.type: single-node\npath.data: {data:?}\npath.logs: {logs:?}\n",
            free_port()?
        );
        fs::write(config.join("opensearch.yml"), settings)?;
        let mut command = bare_command(home.join("bin/opensearch"), own);
        command.env("OPENSEARCH_PATH_CONF", &config).env("OPENSEARCH_TMPDIR", &logs);
        command.env("OPENSEARCH_JAVA_OPTS", "-Xms512m -Xmx512m");
        command.envs(std::env::var_os("JAVA_HOME").map(|java| ("JAVA_HOME", java)));
        if nix::unistd::geteuid().is_root() {
            fs::set_permissions(scratch, PermissionsExt::from_mode(0o755))?;
            [own, &config, &logs, data]
                .iter()
                .try_for_each(|it| chown(it, Some(NOBODY), Some(NOBODY)))?;
            command.uid(NOBODY).gid(NOBODY);
        }
        let (address, agent) = (format!("http://127.0.0.1:{port}"), http());
        let is_ready = || {
            agent.get(format!("{address}/_cluster/health?wait_for_status=yellow")).call().is_ok()
        };
        let _process = Running::start(command.current_dir(own), &own.join("log"), is_ready)?;
        Ok(Self { _process, address, agent, _folder: folder })
    }

    fn post(&self, path: &str, body: &str) -> Result<String> {
        let request = self.agent.post(format!("{}/{path}", self.address));
        Ok(request.content_type("application/json").send(body)?.body_mut().read_to_string()?)
    }

    /// Fills a new index from these bulk requests, with a refresh after each, and commits it.
    pub fn index(&self, name: &str, bulks: &[String], documents: usize) -> Result<()> {
        for bulk in bulks {
            crate::interrupt::check()?;
            let reply =
                self.post(&format!("{name}/_bulk?refresh=true&filter_path=errors"), bulk)?;
            ensure!(reply.contains("false"), "OpenSearch refused some documents");
        }
        self.post(&format!("{name}/_flush"), "")?;
        let count = self.post(&format!("{name}/_count?filter_path=count"), "{}")?;
        ensure!(count == format!("{{\"count\":{documents}}}"), "OpenSearch holds {count}");
        Ok(())
    }
}
