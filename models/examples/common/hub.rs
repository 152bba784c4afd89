//! Fetches one revision of a model from the Hugging Face Hub, into the cache that other clients use too.
//!
//! ```text
//! models--OWNER--NAME/refs/main               the commit that all files come from
//!                     snapshots/COMMIT/FILE
//!                     .no_exist/COMMIT/FILE   an empty marker of a file that the commit lacks
//! ```

use std::cell::Cell;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ureq::Agent;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};

use super::console::{one_line, warn};
use super::files::{SINGLE_WEIGHTS, WEIGHTS_INDEX};

pub struct HubSettings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub is_offline: bool,
}

impl HubSettings {
    /// Reads the variables of Hugging Face's own client.
    pub fn from_env() -> Result<Self> {
        let var = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| var(name).map(PathBuf::from);
        let is_on = |name| {
            var(name)
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        };
        let user_cache =
            path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let home = home.context("there is no home folder for downloads: set HF_HOME")?;
        let token_file = path("HF_TOKEN_PATH").unwrap_or(home.join("token"));
        let token = var("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok());
        let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        Ok(Self {
            endpoint: var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            cache: path("HF_HUB_CACHE")
                .or(path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or(home.join("hub")),
            token: token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            is_offline: is_on("HF_HUB_OFFLINE"),
        })
    }
}

pub struct Hub {
    agent: Agent,
    /// The address of the model's files, up to the revision.
    url: String,
    token: Option<String>,
    /// The Hub is not asked, because the user says so or because it has failed once.
    is_offline: Cell<bool>,
    folder: PathBuf,
    commit: String,
}

impl Hub {
    /// The cached revision comes first, so that a second run is quick and gives the same answers.
    pub fn open(model: &str, settings: HubSettings) -> Result<Self> {
        let folder = settings.cache.join(format!("models--{}", model.replace('/', "--")));
        let reference = folder.join("refs/main");
        let mut hub = Self {
            agent: agent(),
            url: format!("{}/{model}/resolve", settings.endpoint.trim_end_matches('/')),
            token: settings.token,
            is_offline: Cell::new(settings.is_offline),
            folder,
            commit: fs::read_to_string(&reference).unwrap_or_default().trim().to_owned(),
        };
        if !is_commit(&hub.commit) {
            let response = hub.request("HEAD", "main", "config.json")?;
            let response = response.context("the Hub has no config.json under that name")?;
            hub.commit = header(&response, "x-repo-commit").unwrap_or_default().to_owned();
            ensure!(is_commit(&hub.commit), "the Hub names {:?} as its commit", hub.commit);
            write_small(&reference, &hub.commit)
                .with_context(|| format!("cannot store {}", reference.display()))?;
        }
        Ok(hub)
    }

    /// The path of a file that the model may lack.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        // The names of shards come from a downloaded index, and must not lead out of the cache.
        let stays_inside =
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(stays_inside, "it is no file inside the model");
        let path = self.path("snapshots", name);
        if path.is_file() {
            return Ok(Some(path));
        }
        if self.path(".no_exist", name).exists() {
            return Ok(None);
        }
        // Clients fetch the weights last, so a model that has them has the other files that it needs.
        let is_cached = [SINGLE_WEIGHTS, WEIGHTS_INDEX]
            .iter()
            .any(|name| self.path("snapshots", name).is_file());
        match self.download(name, &path) {
            Ok(is_there) => Ok(is_there.then_some(path)),
            Err(error) if is_cached => {
                if !self.is_offline.replace(true) {
                    warn(format_args!(
                        "cannot fetch {name}, so only cached files are used: {}",
                        one_line(&error)
                    ));
                }
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn path(&self, kind: &str, name: &str) -> PathBuf {
        self.folder.join(kind).join(&self.commit).join(name)
    }

    /// Returns whether the commit has the file.
    fn download(&self, name: &str, path: &Path) -> Result<bool> {
        let Some(response) = self.request("GET", &self.commit, name)? else {
            // The marker only spares later runs a request, so a read-only cache can do without it.
            _ = write_small(&self.path(".no_exist", name), "");
            return Ok(false);
        };
        let body = response.into_body();
        let bar = ProgressBar::new(body.content_length().unwrap_or(0))
            .with_style(ProgressStyle::with_template(
                "{msg} {wide_bar} {bytes}/{total_bytes} {eta}",
            )?)
            .with_message(name.to_owned())
            .with_finish(ProgressFinish::AndClear);
        write_whole(path, bar.wrap_read(body.into_reader()))
            .with_context(|| format!("cannot download to {}", path.display()))?;
        Ok(true)
    }

    /// The response for a file, or `None` if the revision lacks it.
    fn request(
        &self,
        method: &str,
        revision: &str,
        name: &str,
    ) -> Result<Option<Response<ureq::Body>>> {
        ensure!(!self.is_offline.get(), "it is not in the cache, and HF_HUB_OFFLINE is set");
        let mut request =
            Request::builder().method(method).uri(format!("{}/{revision}/{name}", self.url));
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = self.agent.run(request.body(())?)?;
        let code = header(&response, "x-error-code");
        match response.status() {
            StatusCode::OK => Ok(Some(response)),
            StatusCode::NOT_FOUND if matches!(code, None | Some("EntryNotFound")) => Ok(None),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                bail!(
                    "the Hub answers {status}: check the model's name, and HF_TOKEN if it is gated"
                )
            }
            status => bail!(
                "the Hub answers {status}{}",
                code.map(|code| format!(" ({code})")).unwrap_or_default()
            ),
        }
    }
}

fn agent() -> Agent {
    // ring builds in a fraction of the time of rustls's default provider.
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, which docs/examples.md says"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .root_certs(RootCerts::PlatformVerifier);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_per_read(Some(Duration::from_secs(300)));
    config.build().new_agent()
}

fn header<'a>(response: &'a Response<ureq::Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn make_folder_of(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn write_small(path: &Path, text: &str) -> io::Result<()> {
    make_folder_of(path)?;
    fs::write(path, text)
}

/// The file gets its name only once it is whole, so an interrupted download is never taken for it.
/// The next attempt overwrites what was left.
fn write_whole(path: &Path, mut contents: impl io::Read) -> io::Result<()> {
    make_folder_of(path)?;
    let incomplete = path.with_added_extension("incomplete");
    let mut file =
        fs::File::options().create(true).write(true).truncate(false).open(&incomplete)?;
    // Another program may be fetching the same file, and has finished or failed once the lock is free.
    file.lock()?;
    if path.is_file() {
        return Ok(());
    }
    file.set_len(0)?;
    io::copy(&mut contents, &mut file)?;
    fs::rename(incomplete, path)
}
