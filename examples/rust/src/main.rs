//! Trains a tiny model to predict a text's next byte: embedding, RMSNorm, SwiGLU and a linear head.
//!
//!   cargo run --release --manifest-path examples/rust/Cargo.toml [-- --gpu]

mod gpu;
mod memory;

use std::process::ExitCode;

use stepfuse::ops::elementwise::Distribution;
use stepfuse::{Backend, Context, TensorMut};

use memory::{Host, Memory};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TEXT: &[u8] = b"the quick brown fox jumps over the lazy dog, and then it naps in the sun";
const TOKENS: usize = TEXT.len() - 1;
const VOCAB: usize = 128;
const HIDDEN: usize = 32;
const STEPS: usize = 60;

struct Parameter<'a, B: Backend> {
    value: TensorMut<'a, B>,
    grad: TensorMut<'a, B>,
    exp_avg: TensorMut<'a, B>,
    exp_avg_sq: TensorMut<'a, B>,
}

/// Returns each step's loss. The same code serves both back ends.
fn train<B: Backend>(memory: &impl Memory<B>) -> Result<Vec<f32>> {
    let context = memory.context();
    let workspace = &mut memory.workspace(64 << 20)?;
    let zeros = |shape: &[usize]| memory.upload(&vec![0.0f32; shape.iter().product()], shape);
    let parameter = |shape: &[usize]| -> Result<_> {
        Ok(Parameter {
            value: zeros(shape)?,
            grad: zeros(shape)?,
            exp_avg: zeros(shape)?,
            exp_avg_sq: zeros(shape)?,
        })
    };

    let mut table = parameter(&[VOCAB, HIDDEN])?;
    let mut head = parameter(&[VOCAB, HIDDEN / 2])?;
    let mut gain = parameter(&[HIDDEN])?;
    for (weight, mean, seed) in [
        (&mut table, 0.0, 1),
        (&mut head, 0.0, 2),
        (&mut gain, 1.0, 3),
    ] {
        context
            .fill()
            .out(&mut weight.value)
            .distribution(Distribution::Normal)
            .shift(mean)
            .scale(0.1)
            .seed(seed)
            .run_with(workspace)?;
    }

    let text: Vec<i32> = TEXT.iter().map(|&byte| byte.into()).collect();
    let text = memory.upload(&text, &[text.len()])?;
    let ids = text.view().narrow(0, 0..TOKENS)?;
    let targets = text.view().narrow(0, 1..TOKENS + 1)?;
    let mut embedded = zeros(&[TOKENS, HIDDEN])?;
    let mut rstd = zeros(&[TOKENS])?;
    // Holds the norm's output, then its gradient, then the embedding's gradient.
    let mut gate_up = zeros(&[TOKENS, HIDDEN])?;
    let mut hidden = zeros(&[TOKENS, HIDDEN / 2])?;
    let mut dhidden = zeros(&[TOKENS, HIDDEN / 2])?;
    let mut losses = zeros(&[STEPS])?;

    for step in 0..STEPS {
        context
            .embedding_forward()
            .ids(ids)
            .weight(&table.value)
            .y(&mut embedded)
            .run_with(workspace)?;
        context
            .rms_norm_forward()
            .x(&embedded)
            .weight(&gain.value)
            .y(&mut gate_up)
            .rstd(&mut rstd)
            .run_with(workspace)?;
        context
            .swiglu_forward()
            .gate_up(&gate_up)
            .y(&mut hidden)
            .run_with(workspace)?;
        context
            .linear_cross_entropy_forward()
            .x(&hidden)
            .weight(&head.value)
            .target(targets)
            .loss(losses.view_mut().narrow(0, step..step + 1)?)
            .dx(&mut dhidden)
            .dweight(&mut head.grad)
            .run_with(workspace)?;

        context
            .swiglu_backward()
            .dy(&dhidden)
            .dgate_up_overwriting_gate_up(&mut gate_up)
            .run_with(workspace)?;
        context
            .rms_norm_backward()
            .x(&embedded)
            .weight(&gain.value)
            .rstd(&rstd)
            .dx_overwriting_dy(&mut gate_up)
            .dweight(&mut gain.grad)
            .run_with(workspace)?;
        context
            .embedding_backward()
            .dy(&gate_up)
            .ids(ids)
            .dweight(&mut table.grad)
            .run_with(workspace)?;

        for parameter in [&mut table, &mut gain, &mut head] {
            context
                .adamw()
                .param(&mut parameter.value)
                .grad(&parameter.grad)
                .exp_avg(&mut parameter.exp_avg)
                .exp_avg_sq(&mut parameter.exp_avg_sq)
                .lr(0.02)
                .step((step + 1) as f64)
                .run_with(workspace)?;
        }
    }
    memory.download(losses.view())
}

fn run() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let losses = match &arguments[..] {
        [] => train(&Host(Context::cpu()?))?,
        [flag] if flag == "--gpu" => train(&gpu::Gpu::open()?)?,
        _ => return Err("the only option is --gpu".into()),
    };
    for (step, loss) in (1..).zip(&losses) {
        if step == 1 || step % 10 == 0 {
            println!("step {step:2}  loss {loss:.4}");
        }
    }
    if losses[STEPS - 1] < losses[0] / 2.0 {
        return Ok(());
    }
    Err("the loss did not fall by half".into())
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
