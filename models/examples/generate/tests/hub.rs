//! Downloads, from a small server that plays the Hub.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use tempfile::TempDir;

use crate::common::console::one_line;
use crate::common::hub::{Hub, HubSettings};

/// The server has every file but `missing`, and a file's contents are the commit that it comes from.
struct Upstream {
    main: &'static str,
    status: u16,
    /// Bodies are announced with this many more bytes than they have.
    lost_bytes: usize,
    requests: usize,
}

struct Mock {
    upstream: Arc<Mutex<Upstream>>,
    endpoint: String,
    cache: TempDir,
}

fn respond(mut stream: TcpStream, upstream: &Mutex<Upstream>) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let mut upstream = upstream.lock().unwrap();
    upstream.requests += 1;
    // The first line is `METHOD /owner/name/resolve/REVISION/FILE HTTP/1.1`.
    let parts: Vec<_> = head[0].split([' ', '/']).collect();
    let commit = if parts[5] == "main" { upstream.main } else { parts[5] };
    let status = match upstream.status {
        _ if !head.contains(&"authorization: Bearer secret".into()) => 401,
        200 if parts[6] == "missing" => 404,
        status => status,
    };
    let length = commit.len() + upstream.lost_bytes;
    let body = if parts[0] == "HEAD" { "" } else { commit };
    let headers =
        format!("x-repo-commit: {commit}\r\ncontent-length: {length}\r\nconnection: close");
    stream.write_all(format!("HTTP/1.1 {status} Status\r\n{headers}\r\n\r\n{body}").as_bytes())
}

impl Mock {
    fn start() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let endpoint = format!("http://{}", listener.local_addr()?);
        let upstream =
            Arc::new(Mutex::new(Upstream { main: "aa", status: 200, lost_bytes: 0, requests: 0 }));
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
        let path = Hub::open("owner/name", settings)?.find(name)?;
        Ok(path.map(std::fs::read_to_string).transpose()?)
    }

    fn upstream(&self) -> std::sync::MutexGuard<'_, Upstream> {
        self.upstream.lock().unwrap()
    }
}

#[test]
fn all_files_come_from_one_commit_and_are_asked_for_once() -> Result<()> {
    let mock = Mock::start()?;
    assert_eq!(mock.fetch("config.json", false)?.as_deref(), Some("aa"));
    mock.upstream().main = "bb";
    for _ in 0..2 {
        assert_eq!(mock.fetch("model.safetensors", false)?.as_deref(), Some("aa"));
        assert_eq!(mock.fetch("missing", false)?, None);
    }
    assert_eq!(mock.upstream().requests, 4);
    assert!(mock.cache.path().join("models--owner--name/snapshots/aa/config.json").is_file());
    Ok(())
}

#[test]
fn a_cached_model_needs_no_hub_and_another_names_the_failure() -> Result<()> {
    for (status, is_offline, cause) in
        [(503, false, "503"), (401, false, "HF_TOKEN"), (200, true, "HF_HUB_OFFLINE")]
    {
        let mock = Mock::start()?;
        mock.fetch("config.json", false)?;
        mock.upstream().status = status;
        assert!(one_line(&mock.fetch("optional", is_offline).unwrap_err()).contains(cause));

        mock.upstream().status = 200;
        mock.fetch("model.safetensors", false)?;
        mock.upstream().status = status;
        mock.upstream().requests = 0;
        assert_eq!(mock.fetch("optional", is_offline)?, None);
        assert_eq!(mock.fetch("model.safetensors", is_offline)?.as_deref(), Some("aa"));
        assert_eq!(mock.upstream().requests, usize::from(!is_offline));
    }
    Ok(())
}

#[test]
fn a_broken_download_is_not_kept_and_no_name_leaves_the_cache() -> Result<()> {
    let mock = Mock::start()?;
    mock.upstream().lost_bytes = 5;
    assert!(mock.fetch("model.safetensors", false).is_err());
    mock.upstream().lost_bytes = 0;
    mock.upstream().requests = 0;
    assert_eq!(mock.fetch("model.safetensors", false)?.as_deref(), Some("aa"));
    assert!(mock.fetch("../outside", false).is_err());
    assert_eq!(mock.upstream().requests, 1);
    Ok(())
}
