//! Downloads from Hugging Face, into the cache that its own tools share.
//!
//! There `refs/main` names a commit, and `snapshots/COMMIT` holds its files, each whole or absent.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tempfile::NamedTempFile;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, RequestBuilder};

use crate::Outcome;

/// Only the whole of a body can be given a time limit.
const LONGEST_DOWNLOAD: Duration = Duration::from_secs(3600);

pub const HELP: &str = "A named model is downloaded once, into Hugging Face's cache. HF_HOME, \
    HF_HUB_CACHE, HF_HUB_OFFLINE, HF_HUB_ETAG_TIMEOUT, HF_ENDPOINT and HF_TOKEN have their usual \
    meanings.";

/// One model's main branch.
pub struct Repository {
    name: String,
    folder: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
    patience: Duration,
}

impl Repository {
    pub fn new(name: &str, variable: impl Fn(&str) -> Option<String>) -> Outcome<Self> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let path = |name| variable(name).map(PathBuf::from);
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let home = home.ok_or("there is no home folder; set HF_HOME")?;
        let cache = path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub"));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let seconds = variable("HF_HUB_ETAG_TIMEOUT").and_then(|text| text.parse::<u32>().ok());
        let is_on = |value: String| ["1", "on", "true", "yes"].contains(&&*value.to_lowercase());
        Ok(Self {
            name: name.to_owned(),
            folder: cache.join(format!("models--{}", name.replace('/', "--"))),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok()),
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_on),
            patience: Duration::from_secs(seconds.unwrap_or(30).into()),
        })
    }

    /// The path of one of its files. Only a file that is not in the cache needs the network.
    pub fn file(&self, file: &str) -> Outcome<PathBuf> {
        let commit = fs::read_to_string(self.folder.join("refs/main"));
        let cached = commit.map(|commit| self.folder.join("snapshots").join(commit).join(file));
        if let Some(path) = cached.ok().filter(|path| path.is_file()) {
            return Ok(path);
        }
        self.download(file).map_err(|why| {
            let Self { name, endpoint, .. } = self;
            format!("{name} is no folder, and {file} cannot be fetched from {endpoint}: {why}")
                .into()
        })
    }

    fn download(&self, file: &str) -> Outcome<PathBuf> {
        if self.offline {
            return Err("HF_HUB_OFFLINE is set, and it is not in the cache".into());
        }
        let agent = self.agent();
        let (url, commit) = self.locate(&agent, file)?;
        let body = self.signed(agent.get(url)).call()?.into_body();

        let snapshot = self.folder.join("snapshots").join(&commit);
        fs::create_dir_all(&snapshot)?;
        let mut partial = NamedTempFile::new_in(&self.folder)?;
        let bar = ProgressBar::new(body.content_length().unwrap_or(0))
            .with_style(ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}")?)
            .with_message(file.to_owned())
            .with_finish(ProgressFinish::AndClear);
        io::copy(&mut bar.wrap_read(body.into_reader()), &mut partial)?;
        partial.as_file().sync_all()?;
        partial.persist(snapshot.join(file))?;
        fs::create_dir_all(self.folder.join("refs"))?;
        fs::write(self.folder.join("refs/main"), commit)?;
        Ok(snapshot.join(file))
    }

    /// A file's address and commit. Only the hub knows the commit, not the storage that it points to.
    fn locate(&self, agent: &Agent, file: &str) -> Outcome<(String, String)> {
        let mut url = format!("{}/{}/resolve/main/{file}", self.endpoint, self.name);
        for _ in 0..5 {
            let request = self.signed(agent.head(&url)).config().max_redirects(0);
            let reply = match request.timeout_global(Some(self.patience)).build().call() {
                // A missing model and a private one get the same answer.
                Err(ureq::Error::StatusCode(status @ (401 | 403 | 404))) => {
                    return Err(format!("status {status}; check the name, or set HF_TOKEN").into());
                }
                reply => reply?,
            };
            let header = |name| reply.headers().get(name).and_then(|value| value.to_str().ok());
            let is_hash =
                |text: &&str| text.len() >= 40 && text.chars().all(|c| c.is_ascii_hexdigit());
            match (header("x-repo-commit").filter(is_hash), header("location")) {
                (Some(commit), _) => return Ok((url, commit.to_owned())),
                (None, Some(moved)) if moved.starts_with('/') => {
                    url = self.endpoint.clone() + moved
                }
                _ => break,
            }
        }
        Err("the answer names no commit".into())
    }

    /// A client that trusts the system's certificates.
    fn agent(&self) -> Agent {
        #[allow(deprecated, reason = "it lacks only post-quantum key exchange, and builds quickly")]
        let cryptography = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(cryptography);
        let is_local = self.endpoint.starts_with("http://127.0.0.1:");
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(ureq::Proxy::try_from_env().filter(|_| !is_local))
            .timeout_connect(Some(self.patience))
            .timeout_recv_response(Some(self.patience))
            .timeout_recv_body(Some(LONGEST_DOWNLOAD))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost);
        config.build().into()
    }

    fn signed<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {}", token.trim())),
            None => request,
        }
    }
}
