//! Downloads from a mirror that names a file's commit only in answer to `HEAD`.
//!
//! Python's client asks in that way, so such mirrors are in use. `hf-hub` 0.4 asks with a ranged `GET`, and
//! gives up on them. Version 1 does not, but it brings an async runtime that doubles the time of a build.

use std::fs::{self, File};
use std::io::{Error, ErrorKind};
use std::path::{Path, PathBuf};

use hf_hub::api::Progress;
use hf_hub::api::sync::ApiError;
use ureq::{RedirectAuthHeaders, Response};

use super::{Bar, is_hash};

pub struct MirroredFile<'a> {
    url: &'a str,
    token: Option<&'a str>,
    pub commit: String,
    etag: String,
    size: u64,
}

fn request(method: &str, url: &str, token: Option<&str>) -> ureq::Request {
    // The headers of interest are on the first answer, and not on that of the store which it redirects to.
    let redirects = if method == "HEAD" { 0 } else { 5 };
    let agent = ureq::builder().try_proxy_from_env(true).redirects(redirects);
    let agent = agent.redirect_auth_headers(RedirectAuthHeaders::SameHost).build();
    let request = agent.request(method, url).set("Accept-Encoding", "identity");
    match token {
        Some(token) => request.set("Authorization", &format!("Bearer {token}")),
        None => request,
    }
}

/// The first of two headers that the answer has.
fn header<'a>(answer: &'a Response, names: [&'static str; 2]) -> Result<&'a str, ApiError> {
    names.iter().find_map(|name| answer.header(name)).ok_or(ApiError::MissingHeader(names[1]))
}

/// A hash becomes the name of a file, so it must be nothing else.
fn hash(value: Option<&str>, header: &'static str) -> Result<String, ApiError> {
    let value = value.map(|value| value.trim_start_matches("W/").trim_matches('"'));
    Ok(value.filter(|value| is_hash(value)).ok_or(ApiError::InvalidHeader(header))?.to_owned())
}

impl<'a> MirroredFile<'a> {
    pub fn ask(url: &'a str, token: Option<&'a str>) -> Result<Self, ApiError> {
        let answer = request("HEAD", url, token).call().map_err(Box::new)?;
        let etag = hash(Some(header(&answer, ["x-linked-etag", "etag"])?), "etag")?;
        let commit = hash(answer.header("x-repo-commit"), "x-repo-commit")?;
        let size = header(&answer, ["x-linked-size", "content-length"])?.parse()?;
        Ok(Self { url, token, commit, etag, size })
    }

    /// Stores the file in the model's `folder` of the cache, as clients do where there are no symbolic links.
    /// The partial file and its lock are those of `hf-hub`.
    pub fn store(&self, folder: &Path, name: &str, mut bar: &mut Bar) -> Result<PathBuf, ApiError> {
        let blob = folder.join("blobs").join(&self.etag);
        fs::create_dir_all(folder.join("blobs"))?;
        let lock = File::create(blob.with_extension("lock"))?;
        lock.lock()?;
        let path = folder.join("snapshots").join(&self.commit).join(name);
        bar.init(self.size as usize, name);
        if !path.is_file() {
            let partial = blob.with_extension("part");
            self.complete(&partial, bar)?;
            path.parent().map(fs::create_dir_all).transpose()?;
            fs::rename(partial, &path)?;
        }
        bar.finish();
        Ok(path)
    }

    fn complete(&self, partial: &Path, bar: &Bar) -> Result<(), ApiError> {
        let file = File::options().create(true).append(true).open(partial)?;
        let start = file.metadata()?.len();
        if start < self.size {
            let request = request("GET", self.url, self.token);
            let answer =
                request.set("Range", &format!("bytes={start}-")).call().map_err(Box::new)?;
            // A server that ignores the range sends the whole file again.
            let kept = if answer.status() == 206 { start } else { 0 };
            file.set_len(kept)?;
            bar.0.set_position(kept);
            std::io::copy(&mut bar.0.wrap_read(answer.into_reader()), &mut &file)?;
        }
        let found = file.metadata()?.len();
        if found != self.size {
            fs::remove_file(partial)?;
            let message = format!("{found} bytes arrived, expected {}", self.size);
            return Err(Error::new(ErrorKind::InvalidData, message).into());
        }
        Ok(())
    }
}
