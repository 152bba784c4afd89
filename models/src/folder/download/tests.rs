//! Downloads, from a small server that plays the Hub.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use tempfile::TempDir;

use super::{HubSettings, Snapshot};
use crate::console::one_line;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    Status(u16),
    /// A proxy answers every request with a page of its own.
    SignInPage,
    /// Each answer breaks off after this many bytes.
    CutAfter(usize),
    /// A download that starts again gets the whole file, whatever range it asks for.
    CutOnceAndNoRanges,
}

/// The server has every file but `missing`. A file's contents are its commit, repeated.
struct Upstream {
    main: &'static str,
    fault: Fault,
    /// Only an answer to `HEAD` names the commit and the file's hash.
    is_mirror: bool,
    requests: usize,
}

struct Mock {
    upstream: Arc<Mutex<Upstream>>,
    endpoint: String,
    cache: TempDir,
}

fn respond(mut stream: TcpStream, upstream: &Mutex<Upstream>) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> =
        lines.take_while(|line| !line.is_empty()).map(|line| line.to_lowercase()).collect();
    let mut upstream = upstream.lock().unwrap();
    upstream.requests += 1;
    // The first line is `GET /owner/name/resolve/REVISION/FILE HTTP/1.1`.
    let parts: Vec<_> = head[0].split([' ', '/']).collect();
    let commit = if parts[5] == "main" { upstream.main } else { parts[5] };
    let name = parts[6];
    let contents = commit.repeat(4);
    let is_head = parts[0] == "head";
    let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    let range = range.unwrap_or(("0", ""));
    let is_probe = !range.1.is_empty();
    let start =
        if upstream.fault == Fault::CutOnceAndNoRanges { 0 } else { range.0.parse().unwrap() };
    let body = if is_probe { &contents[..1] } else { &contents[start..] };

    let mut headers = format!("x-repo-commit: {commit}\r\n");
    let (status, body) = match upstream.fault {
        _ if !head.contains(&"authorization: bearer secret".into()) => (401, ""),
        Fault::Status(status) => (status, ""),
        Fault::SignInPage => {
            headers.clear();
            (200, "<html>")
        }
        _ if name == "missing" => {
            headers += "x-error-code: EntryNotFound\r\n";
            (404, "")
        }
        _ => {
            headers += &format!("etag: \"{commit}{}\"\r\n", name.len());
            headers += &format!("content-range: bytes {start}-/{}\r\n", contents.len());
            (if upstream.fault == Fault::CutOnceAndNoRanges { 200 } else { 206 }, body)
        }
    };
    if upstream.is_mirror && !is_head {
        headers.clear();
    }
    let sent = match upstream.fault {
        _ if is_head => 0,
        Fault::CutAfter(bytes) if !is_probe => bytes.min(body.len()),
        Fault::CutOnceAndNoRanges if !is_probe && range.0 == "0" => 3,
        _ => body.len(),
    };
    headers += &format!("content-length: {}\r\nconnection: close\r\n", body.len());
    write!(stream, "HTTP/1.1 {status} Status\r\n{headers}\r\n{}", &body[..sent])
}

impl Mock {
    fn start() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let endpoint = format!("http://{}", listener.local_addr()?);
        let upstream = Arc::new(Mutex::new(Upstream {
            main: "aa",
            fault: Fault::None,
            is_mirror: false,
            requests: 0,
        }));
        let served = upstream.clone();
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| _ = respond(stream, &served))
        });
        Ok(Self { upstream, endpoint, cache: tempfile::tempdir()? })
    }

    /// The contents of a file, as a new run of a program finds them.
    fn fetch(&self, name: &str, is_offline: bool) -> Result<Option<String>> {
        let settings = HubSettings {
            endpoint: self.endpoint.clone(),
            cache: self.cache.path().into(),
            token: Some("secret".into()),
            is_offline,
        };
        let path = Snapshot::open("owner/name", settings)?.find(name)?;
        Ok(path.map(std::fs::read_to_string).transpose()?)
    }

    fn upstream(&self) -> MutexGuard<'_, Upstream> {
        self.upstream.lock().unwrap()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.cache.path().join("models--owner--name").join(path)
    }
}

#[test]
fn all_files_come_from_one_commit_and_are_asked_for_once() -> Result<()> {
    let mock = Mock::start()?;
    assert_eq!(mock.fetch("config.json", false)?.as_deref(), Some("aaaaaaaa"));
    mock.upstream().main = "bb";
    for _ in 0..2 {
        mock.upstream().requests = 0;
        assert_eq!(mock.fetch("model.safetensors", false)?.as_deref(), Some("aaaaaaaa"));
        assert_eq!(mock.fetch("missing", false)?, None);
    }
    assert_eq!(mock.upstream().requests, 0);
    assert!(mock.cached("snapshots/aa/config.json").is_file());
    Ok(())
}

#[test]
fn a_cached_model_needs_no_hub_and_another_names_the_failure() -> Result<()> {
    for (fault, is_offline, cause) in [
        (Fault::Status(503), false, "503"),
        (Fault::Status(401), false, "HF_TOKEN"),
        (Fault::SignInPage, false, "sign-in page"),
        (Fault::None, true, "HF_HUB_OFFLINE"),
    ] {
        let mock = Mock::start()?;
        mock.fetch("config.json", false)?;
        mock.upstream().fault = fault;
        assert!(one_line(&mock.fetch("optional", is_offline).unwrap_err()).contains(cause));

        mock.upstream().fault = Fault::None;
        mock.fetch("model.safetensors", false)?;
        mock.upstream().fault = fault;
        mock.upstream().requests = 0;
        assert_eq!(mock.fetch("optional", is_offline)?, None);
        assert_eq!(mock.fetch("model.safetensors", is_offline)?.as_deref(), Some("aaaaaaaa"));
        assert_eq!(mock.upstream().requests == 0, is_offline);
        assert!(
            !mock.cached("snapshots/aa/optional").exists() && !mock.cached(".no_exist").exists()
        );
    }
    Ok(())
}

#[test]
fn a_proxys_404_leaves_nothing_in_the_cache() -> Result<()> {
    let mock = Mock::start()?;
    mock.fetch("config.json", false)?;
    mock.upstream().fault = Fault::Status(404);
    assert_eq!(mock.fetch("optional", false)?, None);
    mock.upstream().fault = Fault::None;
    assert_eq!(mock.fetch("optional", false)?.as_deref(), Some("aaaaaaaa"));
    Ok(())
}

#[test]
fn a_cut_download_resumes_and_a_spoiled_one_is_not_kept() -> Result<()> {
    let mock = Mock::start()?;
    mock.fetch("config.json", false)?;
    mock.upstream().fault = Fault::CutAfter(3);
    assert_eq!(mock.fetch("model.safetensors", false)?.as_deref(), Some("aaaaaaaa"));

    mock.upstream().fault = Fault::CutOnceAndNoRanges;
    assert!(
        one_line(&mock.fetch("b.safetensors", false).unwrap_err()).contains("11 bytes arrived")
    );
    mock.upstream().fault = Fault::None;
    assert_eq!(mock.fetch("b.safetensors", false)?.as_deref(), Some("aaaaaaaa"));

    mock.upstream().requests = 0;
    assert!(mock.fetch("../outside", false).is_err());
    assert_eq!(mock.upstream().requests, 0);
    Ok(())
}

#[test]
fn a_mirror_that_describes_files_only_for_head_serves_them_whole() -> Result<()> {
    let mock = Mock::start()?;
    mock.upstream().is_mirror = true;
    assert_eq!(mock.fetch("config.json", false)?.as_deref(), Some("aaaaaaaa"));
    mock.upstream().main = "bb";
    assert_eq!(mock.fetch("missing", false)?, None);
    for (fault, name) in [(Fault::CutAfter(3), "a"), (Fault::CutOnceAndNoRanges, "bc")] {
        mock.upstream().fault = fault;
        assert_eq!(mock.fetch(name, false)?.as_deref(), Some("aaaaaaaa"));
        assert_eq!(mock.fetch(name, true)?.as_deref(), Some("aaaaaaaa"));
    }

    let mock = Mock::start()?;
    mock.upstream().is_mirror = true;
    mock.upstream().main = "..";
    assert!(one_line(&mock.fetch("config.json", false).unwrap_err()).contains("invalid"));
    Ok(())
}

#[test]
fn the_caches_place_follows_the_python_clients_variables() -> Result<()> {
    let home = std::env::home_dir().unwrap();
    for (variables, expected) in [
        (&[("HF_HOME", "~/x")][..], home.join("x/hub")),
        (&[("HF_HOME", "$DISK/x"), ("DISK", "/disk")], "/disk/x/hub".into()),
        (&[("HF_HOME", "/x"), ("HF_HUB_CACHE", "~/y")], home.join("y")),
        (&[("XDG_CACHE_HOME", "/x"), ("HF_HOME", "")], "/x/huggingface/hub".into()),
    ] {
        let lookup =
            |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into());
        assert_eq!(HubSettings::from_variables(lookup)?.cache, expected);
    }
    Ok(())
}
