//! Trains a small Qwen3-style transformer to predict the next byte of a file.
//!
//! ```sh
//! cargo run --release --manifest-path examples/rust/Cargo.toml -- [--gpu] [FILE [STEPS]]
//! ```
//!
//! With no file it reads its own source. The CPU computes in fp32, and a GPU in bf16.

#![forbid(unsafe_code)]

mod layers;
mod model;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use stepfuse::{Backend, Buffer, Context, DType};

use layers::Device;
use model::Model;

const VOCAB: usize = 256;
const LAYERS: usize = 2;
const HIDDEN: usize = 64;
const INTERMEDIATE: usize = 192;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD_DIM: usize = 32;
const QKV_WIDTH: usize = (HEADS + 2 * KV_HEADS) * HEAD_DIM;
const BATCH: usize = 8;
const SEQ: usize = 64;
const TOKENS: usize = BATCH * SEQ;
const LEARNING_RATE: f64 = 3e-3;
const NORM_EPS: f64 = 1e-6;

const USAGE: &str = "the arguments are [--gpu] [FILE [STEPS]], with at least 1 step";

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// The same code serves both back ends.
fn train<B: Backend>(context: Context<B>, dtype: DType, text: &[u8], steps: u64) -> Outcome {
    let context = context.on_new_stream()?;
    let mut ids = Buffer::zeros(&context, DType::I32, &[TOKENS])?;
    let mut targets = Buffer::zeros(&context, DType::I32, &[TOKENS])?;
    let device = &mut Device::new(context, dtype)?;
    let mut model = Model::new(device)?;
    let mut random = 0u64;
    for step in 1..=steps {
        let starts = [(); BATCH].map(|()| {
            // Knuth's generator.
            random = random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (random >> 24) as usize % (text.len() - SEQ)
        });
        for (tokens, text) in [(&mut ids, text), (&mut targets, &text[1..])] {
            let bytes = starts.iter().flat_map(|&start| &text[start..start + SEQ]);
            let values: Vec<i32> = bytes.map(|&byte| byte.into()).collect();
            device.context.upload(&values, tokens.view_mut())?;
        }
        model.forward_and_backward(device, &ids, &targets)?;
        model.update(device, step)?;
        if step == 1 || step % 20 == 0 || step == steps {
            let (loss, norm) = (model.loss.to_vec::<f32>()?[0], model.norm.to_vec::<f32>()?[0]);
            println!("step {step:4}  loss {loss:.4}  gradient norm {norm:.4}");
            if !norm.is_finite() {
                return Err("training diverged".into());
            }
        }
    }
    Ok(())
}

fn read_text(path: &Path) -> Result<Vec<u8>, String> {
    let name = path.display();
    let text = std::fs::read(path).map_err(|error| format!("cannot read {name}: {error}"))?;
    if text.len() <= SEQ {
        return Err(format!("{name} has {} bytes, expected at least {}", text.len(), SEQ + 1));
    }
    Ok(text)
}

fn run(mut arguments: Vec<OsString>) -> Outcome {
    let on_gpu = arguments.first().map_or(false, |first| first == "--gpu");
    arguments.drain(..usize::from(on_gpu));
    let steps = arguments.get(1).map_or(300, |steps| steps.to_string_lossy().parse().unwrap_or(0));
    let has_option = arguments.iter().any(|argument| argument.to_string_lossy().starts_with('-'));
    if arguments.len() > 2 || has_option || steps == 0 {
        return Err(USAGE.into());
    }
    let text = match arguments.first() {
        Some(path) => read_text(Path::new(path))?,
        None => include_bytes!("layers.rs").to_vec(),
    };
    if on_gpu {
        train(Context::cuda(0)?, DType::Bf16, &text, steps)
    } else {
        train(Context::cpu()?, DType::F32, &text, steps)
    }
}

fn main() -> ExitCode {
    if let Err(error) = run(std::env::args_os().skip(1).collect()) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
