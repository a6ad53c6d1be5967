//! Finding models by name, in a temporary cache and on a mock of the hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::{fs, thread};

use super::assert_fails;
use crate::Outcome;
use crate::source::Source;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Gives `replies` in order, then goes away. The thread returns the requests.
fn mock(replies: Vec<String>) -> (String, thread::JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let answer = move |reply: String| {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        stream.write_all(reply.as_bytes()).unwrap();
        request.join("\n")
    };
    (endpoint, thread::spawn(move || replies.into_iter().map(answer).collect()))
}

fn reply(head: &str, length: usize, body: &str) -> String {
    format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}")
}

#[test]
fn a_file_is_downloaded_once_and_only_kept_if_whole() -> Outcome<()> {
    let found = reply(&format!("302 Found\r\nx-repo-commit: {COMMIT}\r\nlocation: /store"), 0, "");
    let (endpoint, server) = mock(vec![
        reply("404 Not Found", 0, ""),
        reply("200 OK\r\nx-repo-commit: no hash", 0, ""),
        found.clone(),
        reply("200 OK", 9, "cut"),
        reply("307 Moved\r\nlocation: /new/name", 0, ""),
        found.clone(),
        found,
        reply("200 OK", 5, "whole"),
    ]);
    let home = tempfile::tempdir()?;
    let source = Source::find("some/model", |name| match name {
        "HF_HOME" => Some(home.path().display().to_string()),
        "HF_ENDPOINT" => Some(endpoint.clone()),
        "HF_TOKEN" => Some("made-up".to_owned()),
        _ => None,
    })?;
    assert_fails(source.weights(), "status 404; check the name");
    assert_fails(source.weights(), "names no commit");
    assert_fails(source.weights(), "model.safetensors cannot be fetched");
    let path = source.weights()?;
    let expected = format!("hub/models--some--model/snapshots/{COMMIT}/model.safetensors");
    assert_eq!((&path, &*fs::read_to_string(&path)?), (&home.path().join(expected), "whole"));

    let requests = server.join().unwrap();
    assert!(requests[0].starts_with("HEAD /some/model/resolve/main/model.safetensors"));
    assert!(requests[6].starts_with("GET /new/name") && requests[6].contains("Bearer made-up"));
    assert_eq!(source.weights()?, path);
    Ok(())
}

#[test]
fn names_are_looked_up_in_the_shared_cache() -> Outcome<()> {
    let root = tempfile::tempdir()?;
    let repository = root.path().join("huggingface/hub/models--some--model");
    let file = repository.join("snapshots/abc/config.json");
    for (path, text) in [(&repository.join("refs/main"), "abc"), (&file, "{}")] {
        fs::create_dir_all(path.parent().unwrap())?;
        fs::write(path, text)?;
    }
    for (variable, below) in
        [("XDG_CACHE_HOME", ""), ("HF_HOME", "huggingface"), ("HF_HUB_CACHE", "huggingface/hub")]
    {
        let environment = |name: &str| match name {
            "HF_HUB_OFFLINE" => Some("1".to_owned()),
            "HF_TOKEN" => Some("unused".to_owned()),
            _ => (name == variable).then(|| root.path().join(below).display().to_string()),
        };
        let source = Source::find("some/model", environment)?;
        assert_eq!(source.file("config.json")?, file);
        assert_fails(source.weights(), "HF_HUB_OFFLINE is set");
    }
    for bad in ["", "./missing", "a/b/c", "a/..", "two words", file.to_str().unwrap()] {
        assert_fails(Source::find(bad, |_| None), "neither a folder nor a name");
    }
    Ok(())
}
