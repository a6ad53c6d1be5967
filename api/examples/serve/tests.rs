//! Starts the service on a free loopback port, on the one thread that also runs its clients.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::*;
use classifier::{CLASSES, probabilities};
use networks::{Mlp, PIXELS};

async fn launch(arguments: &[&str]) -> Result<SocketAddr, Box<dyn Error>> {
    let port: &[&str] = if arguments.contains(&"--port") { &[] } else { &["--port", "0"] };
    let mut out = Vec::new();
    let options = Options::try_parse_from([&["serve"], port, arguments].concat())?;
    tokio::spawn(start(options, &mut out).await?);
    Ok(String::from_utf8(out)?.trim().trim_start_matches("http://").parse()?)
}

async fn send(address: SocketAddr, bytes: String) -> String {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(bytes.as_bytes()).await.unwrap();
    let mut reply = Vec::new();
    // A server that refuses to read on may reset the connection after its answer.
    let _ = stream.read_to_end(&mut reply).await;
    String::from_utf8(reply).unwrap()
}

async fn request(address: SocketAddr, line: &str, body: String) -> (u16, Value) {
    let head = format!("Host: {address}\r\nConnection: close\r\nContent-Length: {}", body.len());
    let reply = send(address, format!("{line} HTTP/1.1\r\n{head}\r\n\r\n{body}")).await;
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), serde_json::from_str(body).unwrap())
}

fn network(seed: u64) -> Mlp {
    Mlp::new(&Device::cpu(0), &Generator::new(seed)).unwrap()
}

fn pixels(seed: usize) -> Vec<f32> {
    (0..PIXELS).map(|i| (i * (seed + 1) % 256) as f32).collect()
}

async fn post_image(address: SocketAddr, seed: usize) -> (u16, Value) {
    request(address, "POST /classify", json!({ "pixels": pixels(seed) }).to_string()).await
}

#[track_caller]
fn assert_answer((status, answer): (u16, Value), model: &Mlp, seed: usize) {
    assert_eq!(status, 200, "{answer}");
    let direct = probabilities(model, pixels(seed), &Device::cpu(0));
    assert_eq!(answer["probabilities"], json!(direct.to_vec::<f32>().unwrap()));
    let class = direct.argmax(-1).item::<i64>().unwrap() as usize;
    assert_eq!((&answer["class"], &answer["name"]), (&json!(class), &json!(CLASSES[class])));
}

#[tokio::test]
async fn good_requests_are_answered_among_bad_ones() {
    let address = launch(&["--devices", "cpu:0,cpu:1"]).await.unwrap();
    let ending_in = |last| format!("{{\"pixels\": [{}{last}]}}", "0,".repeat(PIXELS - 1));
    let bad = [
        ("POST /classify", String::new(), 400, "not JSON"),
        ("POST /classify", "{\"pixels\": [1,".to_owned(), 400, "not JSON"),
        ("POST /classify", "{}".to_owned(), 400, "missing field `pixels`"),
        ("POST /classify", ending_in("0,0"), 400, "784 pixels, not 785"),
        ("POST /classify", ending_in("NaN"), 400, "not JSON"),
        ("POST /classify", ending_in("null"), 400, "null"),
        ("POST /classify", ending_in("1e999"), 400, "out of range"),
        ("POST /classify", ending_in("-1"), 400, "pixel 783 is -1"),
        ("POST /classify", " ".repeat(routes::BODY_LIMIT + 1), 413, "limit"),
        ("GET /classify", String::new(), 405, "POST /classify"),
        ("GET /other", String::new(), 404, "POST /classify"),
    ];
    let mut stalled = TcpStream::connect(address).await.unwrap();
    stalled.write_all(b"POST /classify HTTP/1.1\r\nContent-Length: 9\r\n\r\n{").await.unwrap();

    let mut pending = Vec::new();
    for (seed, (line, body, status, cause)) in bad.into_iter().enumerate() {
        let refusal = tokio::spawn(request(address, line, body));
        pending.push((seed, tokio::spawn(post_image(address, seed)), refusal, status, cause));
    }
    assert!(send(address, "no HTTP at all\r\n\r\n".into()).await.starts_with("HTTP/1.1 400"));
    let model = network(0);
    for (seed, answer, refusal, expected, cause) in pending {
        assert_answer(answer.await.unwrap(), &model, seed);
        let (status, body) = refusal.await.unwrap();
        assert!(status == expected && body["error"].as_str().unwrap().contains(cause), "{body}");
    }
    let marked = format!("\u{feff}{}", json!({ "pixels": pixels(1) }));
    assert_answer(request(address, "POST /classify", marked).await, &model, 1);
    let (_, about) = request(address, "GET /", String::new()).await;
    assert!(about["serving"].as_str().unwrap().contains("untrained"));
}

#[tokio::test]
async fn serves_plain_weights_and_checkpoints() {
    let (folder, model) = (tempfile::tempdir().unwrap(), network(7));
    let [plain, run] = ["plain", "run"].map(|name| folder.path().join(name));
    cantus::io::save_module(&plain, &model).unwrap();
    let mut step = 3usize;
    cantus::io::Checkpoint::new()
        .model("model", &model)
        .part("step", &mut step)
        .save(&run)
        .unwrap();
    for file in [&plain, &run] {
        let arguments = ["--devices", "cpu:0,cpu:1", "--weights", file.to_str().unwrap()];
        let address = launch(&arguments).await.unwrap();
        for seed in 0..2 {
            assert_answer(post_image(address, seed).await, &model, seed);
        }
    }

    let mut damaged = std::fs::read(&run).unwrap();
    *damaged.last_mut().unwrap() ^= 1;
    std::fs::write(&run, damaged).unwrap();
    let error = launch(&["--weights", run.to_str().unwrap()]).await.unwrap_err();
    assert!(error.to_string().contains("checksum"), "{error}");

    let bias = model.params().pop().unwrap();
    bias.set(&(bias.tensor() * f64::NAN)).unwrap();
    cantus::io::save_module(&plain, &model).unwrap();
    let address = launch(&["--weights", plain.to_str().unwrap()]).await.unwrap();
    assert_eq!(post_image(address, 0).await.0, 500);
}

#[tokio::test]
async fn a_start_that_fails_names_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let [missing, other] = ["gone", "other"].map(|name| folder.path().join(name));
    cantus::io::save_module(&other, &nn::Linear::new(2, 2, &Device::cpu(0)).unwrap()).unwrap();
    let taken = launch(&[]).await.unwrap().port().to_string();
    for (arguments, cause) in [
        (["--weights", missing.to_str().unwrap()], "gone"),
        (["--weights", other.to_str().unwrap()], "first.weight"),
        (["--devices", "cpu:0,tpu"], "unknown device"),
        (["--devices", "cpu:0,meta"], "meta"),
        (["--port", &taken], "cannot listen on port"),
    ] {
        let message = launch(&arguments).await.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

/// Holds up the first of two devices, with `backlog` ops queued, and sends a request to each.
async fn is_answered_while_another_waits(devices: [&str; 2], backlog: usize) {
    let address = launch(&["--devices", &devices.join(",")]).await.unwrap();
    let held: Device = devices[0].parse().unwrap();
    let (release, released) = mpsc::channel::<()>();
    let (released, gave_up) = (Mutex::new(released), Arc::new(AtomicBool::new(false)));
    let flag = gave_up.clone();
    let mut last = Tensor::kernel(&[Tensor::zeros(1, &held)], 1, DType::F32, move |_, _| {
        // If the service blocked its thread, nothing else would end this.
        let waited = released.lock().unwrap().recv_timeout(Duration::from_secs(30));
        flag.store(waited.is_err(), Ordering::SeqCst);
        Ok(())
    });
    held.permit().await.run(|| (0..backlog).for_each(|_| last += 1.0));

    // Whichever arrives first goes to the held device.
    let mut requests = tokio::task::JoinSet::new();
    requests.spawn(post_image(address, 1));
    requests.spawn(post_image(address, 1));
    let model = network(0);
    assert_answer(requests.join_next().await.unwrap().unwrap(), &model, 1);
    assert_eq!(request(address, "POST /classify", "{".into()).await.0, 400);
    assert!(!gave_up.load(Ordering::SeqCst) && requests.try_join_next().is_none());

    release.send(()).unwrap();
    assert_answer(requests.join_next().await.unwrap().unwrap(), &model, 1);
}

#[tokio::test(flavor = "current_thread")]
async fn waiting_for_a_result_blocks_no_other_request() {
    is_answered_while_another_waits(["cpu:10", "cpu:11"], 0).await;
}

#[tokio::test(flavor = "current_thread")]
async fn waiting_for_room_in_a_full_queue_blocks_no_other_request() {
    is_answered_while_another_waits(["cpu:12", "cpu:13"], 2000).await;
}
