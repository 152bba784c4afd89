//! One revision of a model on the Hugging Face Hub. `hf-hub` fetches its files, into the cache that other
//! programs use too.

mod mirror;

use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::api::Progress;
use hf_hub::api::sync::{Api, ApiBuilder, ApiError};
use hf_hub::{Cache, Repo, RepoType};
use indicatif::ProgressBar;

use self::mirror::MirroredFile;
use super::files::{SINGLE_WEIGHTS, WEIGHTS_INDEX};
use crate::console::one_line;

/// How often a download is tried. Each attempt resumes where the last one broke off.
const ATTEMPTS: u32 = 4;
/// The pause before the second attempt, which doubles for each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(250);

/// The variables of Hugging Face's Python client. `hf-hub` reads only two of them itself.
pub struct HubSettings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub is_offline: bool,
}

impl HubSettings {
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(variables: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let var = |name: &str| variables(name).filter(|value| !value.is_empty());
        let home_folder = || std::env::home_dir()?.into_os_string().into_string().ok();
        let expand = |path: &str| {
            PathBuf::from(&*shellexpand::full_with_context_no_errors(path, home_folder, var))
        };
        let path = |name| var(name).map(|value| expand(&value));
        let is_on = |name| {
            var(name)
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        };
        let user_cache =
            path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let home = home.context("there is no home folder for downloads: set HF_HOME")?;
        let token_file = path("HF_TOKEN_PATH").unwrap_or(home.join("token"));
        let token = var("HF_TOKEN").or_else(|| std::fs::read_to_string(token_file).ok());
        let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        let endpoint = var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path("HF_HUB_CACHE")
                .or(path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or(home.join("hub")),
            token: token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            is_offline: is_on("HF_HUB_OFFLINE"),
        })
    }
}

pub struct Snapshot {
    api: Api,
    cache: Cache,
    token: Option<String>,
    model: String,
    /// The model's folder in the cache.
    folder: PathBuf,
    commit: String,
    /// The Hub is not asked, because the user says so or because it has failed once.
    is_offline: AtomicBool,
}

impl Snapshot {
    /// The cached revision comes first, so that a second run is quick and gives the same answers.
    pub fn open(model: &str, settings: HubSettings) -> Result<Self> {
        let HubSettings { endpoint, cache, token, is_offline } = settings;
        let folder = cache.join(Repo::model(model.into()).folder_name());
        let cache = Cache::new(cache);
        let api = ApiBuilder::from_cache(cache.clone()).with_endpoint(endpoint);
        let mut snapshot = Self {
            api: api.with_token(token.clone()).build()?,
            cache,
            token,
            model: model.into(),
            folder,
            commit: "main".into(),
            is_offline: is_offline.into(),
        };
        if snapshot.commit_of_main().is_none() {
            // Any download records the commit that its revision stood for.
            let is_there = snapshot.download("config.json")?;
            ensure!(is_there, "the Hub has no config.json under that name");
        }
        snapshot.commit = snapshot.commit_of_main().context("the Hub names no commit")?;
        Ok(snapshot)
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
        match self.download(name) {
            Ok(is_there) => Ok(is_there.then_some(path)),
            Err(error) if is_cached && !name.ends_with(".safetensors") => {
                if !self.is_offline.swap(true, Ordering::Relaxed) {
                    let cause = one_line(&error);
                    log::warn!("cannot fetch {name}, so only cached files are used: {cause}");
                }
                Ok(None)
            }
            // A model in shards lacks the single file.
            Err(_) if is_cached && name == SINGLE_WEIGHTS => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn commit_of_main(&self) -> Option<String> {
        let commit = std::fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_hash(commit))
    }

    fn path(&self, kind: &str, name: &str) -> PathBuf {
        self.folder.join(kind).join(&self.commit).join(name)
    }

    /// Returns whether the commit has the file.
    fn download(&self, name: &str) -> Result<bool> {
        let is_offline = self.is_offline.load(Ordering::Relaxed);
        ensure!(
            !is_offline,
            "it is not in the cache, and HF_HUB_OFFLINE is set or the Hub has failed"
        );
        let mut failures = 0;
        loop {
            let mut bar = Bar(ProgressBar::new(0));
            let error = match self.attempt(name, &mut bar) {
                Ok(path) => return discard_unless_whole(&path, bar.0.length()).map(|()| true),
                // Another program is fetching the same file, and each attempt waits some seconds for it.
                Err(ApiError::LockAcquisition(_)) => continue,
                Err(ApiError::RequestError(error)) => match *error {
                    ureq::Error::Status(status @ (401 | 403), _) => bail!(
                        "the Hub answers {status}: check the model's name, and HF_TOKEN if it is gated"
                    ),
                    ureq::Error::Status(404, response) => {
                        return self.note_absence(name, &response);
                    }
                    ureq::Error::Status(status, _) => anyhow!("the Hub answers {status}"),
                    ureq::Error::Transport(cause) => anyhow!("{cause}"),
                },
                Err(ApiError::IoError(cause)) => cause.into(),
                Err(other) => {
                    bail!("the answer is not the Hub's, and may be a sign-in page: {other}")
                }
            };
            failures += 1;
            if failures == ATTEMPTS {
                return Err(error);
            }
            std::thread::sleep(FIRST_PAUSE * (1 << (failures - 1)));
        }
    }

    fn attempt(&self, name: &str, bar: &mut Bar) -> Result<PathBuf, ApiError> {
        let repo = Repo::with_revision(self.model.clone(), RepoType::Model, self.commit.clone());
        let remote = self.api.repo(repo.clone());
        match remote.download_with_progress(name, &mut *bar) {
            Err(ApiError::MissingHeader(_)) => {
                let url = remote.url(name);
                let file = MirroredFile::ask(&url, self.token.as_deref())?;
                let path = file.store(&self.folder, name, bar)?;
                self.cache.repo(repo).create_ref(&file.commit)?;
                Ok(path)
            }
            result => result,
        }
    }

    /// Takes a 404. The marker of an absent file binds every program that shares the cache, so it is written
    /// only if the Hub itself says that this commit lacks the file, and not for a proxy's 404.
    fn note_absence(&self, name: &str, response: &ureq::Response) -> Result<bool> {
        match response.header("x-error-code") {
            Some("EntryNotFound") if response.header("x-repo-commit") == Some(&self.commit) => {
                let marker = self.path(".no_exist", name);
                // The marker only spares later runs a request, so a read-only cache can do without it.
                _ = marker.parent().map(std::fs::create_dir_all);
                _ = std::fs::write(marker, "");
            }
            None | Some("EntryNotFound") => {}
            Some(code) => bail!("the Hub answers 404 ({code})"),
        }
        Ok(false)
    }
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// `hf-hub` keeps whatever arrives, even from a server that breaks off silently or ignores a range.
fn discard_unless_whole(path: &Path, expected: Option<u64>) -> Result<()> {
    let found = path.metadata()?.len();
    let Some(expected) = expected.filter(|&expected| expected != found) else { return Ok(()) };
    let blob = path.canonicalize()?;
    std::fs::remove_file(path)?;
    _ = std::fs::remove_file(blob);
    bail!("{found} bytes arrived, expected {expected}")
}

/// `hf-hub`'s progress bar, which also remembers the file's size, and leaves no line behind.
struct Bar(ProgressBar);

impl Progress for &mut Bar {
    fn init(&mut self, size: usize, filename: &str) {
        self.0.init(size, filename);
    }

    fn update(&mut self, size: usize) {
        self.0.inc(size as u64);
    }

    fn finish(&mut self) {
        self.0.finish_and_clear();
    }
}

#[cfg(test)]
mod tests;
