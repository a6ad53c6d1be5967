//! Requests and answers. Every refusal is a status with `{"error": why}`, and affects no other request.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::classifier::{CLASSES, Classifier};
use crate::networks::PIXELS;

pub const USAGE: &str = "POST /classify takes {\"pixels\": [..]}: the 28 rows of an image as 784 \
    numbers from 0 (background) to 255. It answers with the class, its name, and all probabilities. \
    GET / says what is served.";

/// Enough for an image with every digit of an `f64` and a line for each pixel.
pub const BODY_LIMIT: usize = 64 << 10;

#[derive(Deserialize)]
struct Image {
    pixels: Vec<f32>,
}

pub fn router(classifier: Classifier) -> Router {
    Router::new()
        .route("/", get(describe))
        .route("/classify", post(classify))
        .fallback(async || refuse(StatusCode::NOT_FOUND, USAGE))
        .method_not_allowed_fallback(async || refuse(StatusCode::METHOD_NOT_ALLOWED, USAGE))
        .layer(DefaultBodyLimit::max(BODY_LIMIT))
        .with_state(Arc::new(classifier))
}

fn answer(status: StatusCode, body: &Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], format!("{body}\n")).into_response()
}

fn refuse(status: StatusCode, why: impl ToString) -> Response {
    answer(status, &json!({ "error": why.to_string() }))
}

async fn describe(State(classifier): State<Arc<Classifier>>) -> Response {
    let about = json!({ "serving": classifier.description, "classes": CLASSES, "usage": USAGE });
    answer(StatusCode::OK, &about)
}

fn pixels_of(body: &[u8]) -> Result<Vec<f32>, String> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let Image { pixels } = serde_json::from_slice(body)
        .map_err(|error| format!("the body is not JSON like {{\"pixels\": [..]}}: {error}"))?;
    if pixels.len() != PIXELS {
        return Err(format!("an image has {PIXELS} pixels, not {}", pixels.len()));
    }
    match pixels.iter().position(|pixel| !(0.0..=255.0).contains(pixel)) {
        Some(i) => Err(format!("pixel {i} is {}, and must be from 0 to 255", pixels[i])),
        None => Ok(pixels),
    }
}

async fn classify(
    State(classifier): State<Arc<Classifier>>,
    body: Result<Bytes, BytesRejection>,
) -> Response {
    let pixels = match body.map(|body| pixels_of(&body)) {
        Ok(Ok(pixels)) => pixels,
        Ok(Err(why)) => return refuse(StatusCode::BAD_REQUEST, why),
        Err(unread) => return refuse(unread.status(), unread.body_text()),
    };
    let why = match classifier.classify(pixels).await {
        Ok(probabilities) if probabilities.iter().all(|p| p.is_finite()) => {
            let likelier = |a, b| if probabilities[b] > probabilities[a] { b } else { a };
            let class: usize = (0..CLASSES.len()).fold(0, likelier);
            let name = CLASSES[class];
            let found = json!({ "class": class, "name": name, "probabilities": probabilities });
            return answer(StatusCode::OK, &found);
        }
        Ok(_) => "the model's output is not finite; its weights may be damaged".to_owned(),
        Err(error) => error.to_string(),
    };
    refuse(StatusCode::INTERNAL_SERVER_ERROR, why)
}
