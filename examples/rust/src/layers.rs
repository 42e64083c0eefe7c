//! The layers. Each owns its parameters and its results: `y`, and the gradient of its input.

use stepfuse::ops::elementwise::Distribution;
use stepfuse::DType::F32;
use stepfuse::{Backend, Buffer, Context, DType, ErrorKind, Result, SdpaPlan, Tensor, Workspace};

use crate::{BATCH, HEADS, HEAD_DIM, HIDDEN, KV_HEADS, NORM_EPS, QKV_WIDTH, SEQ, TOKENS};

/// What all layers share.
pub struct Device<B: Backend> {
    pub context: Context<B>,
    pub workspace: Workspace<'static, B>,
    /// Of weights and activations.
    dtype: DType,
    seed: u64,
    cos: Buffer<B>,
    sin: Buffer<B>,
    forward_plan: Plan<B>,
    backward_plan: Plan<B>,
}

impl<B: Backend> Device<B> {
    pub fn new(context: Context<B>, dtype: DType) -> Result<Self> {
        // Ample for this model. A call's `workspace_size()` says what it wants.
        let mut workspace = Workspace::allocate(&context, 64 << 20)?;
        let table = || Buffer::zeros(&context, F32, &[SEQ, HEAD_DIM / 2]);
        let (mut cos, mut sin) = (table()?, table()?);
        context.rope_table().cos(&mut cos).sin(&mut sin).run_with(&mut workspace)?;
        let (forward_plan, backward_plan) = (Plan::Unmade, Plan::Unmade);
        Ok(Self { context, workspace, dtype, seed: 0, cos, sin, forward_plan, backward_plan })
    }

    pub fn activation(&self, width: usize) -> Result<Buffer<B>> {
        Buffer::zeros(&self.context, self.dtype, &[TOKENS, width])
    }

    pub fn floats(&self, shape: &[usize]) -> Result<Buffer<B>> {
        Buffer::zeros(&self.context, F32, shape)
    }
}

/// Attention needs a plan. The first call makes it, and it serves every later layer and step.
enum Plan<B: Backend> {
    Unmade,
    Made(SdpaPlan<B>),
    /// Where cuDNN cannot serve a case, the library's slower tiled kernels do, but only on request.
    Tiled,
}

impl<B: Backend> Plan<B> {
    fn get(&mut self, make: impl FnOnce() -> Result<SdpaPlan<B>>) -> Result<&Self> {
        if let Self::Unmade = self {
            *self = match make() {
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    eprintln!("using tiled attention: {error}");
                    Self::Tiled
                }
                plan => Self::Made(plan?),
            };
        }
        Ok(self)
    }
}

/// A weight, with its gradient, its fp32 master copy and AdamW's moments.
pub struct Parameter<B: Backend> {
    pub value: Buffer<B>,
    pub master: Buffer<B>,
    pub grad: Buffer<B>,
    pub exp_avg: Buffer<B>,
    pub exp_avg_sq: Buffer<B>,
}

impl<B: Backend> Parameter<B> {
    /// A matrix starts random, and a norm's gain at 1.
    pub fn new(d: &mut Device<B>, shape: &[usize]) -> Result<Self> {
        let (mean, deviation) = if shape.len() == 2 { (0.0, 0.02) } else { (1.0, 0.0) };
        let (mut value, mut master) =
            (Buffer::zeros(&d.context, d.dtype, shape)?, d.floats(shape)?);
        d.seed += 1;
        let normal = d.context.fill().distribution(Distribution::Normal).seed(d.seed);
        normal.shift(mean).scale(deviation).out(&mut master).run_with(&mut d.workspace)?;
        d.context.copy().x(&master).out(&mut value).run_with(&mut d.workspace)?;
        let (grad, exp_avg, exp_avg_sq) = (d.floats(shape)?, d.floats(shape)?, d.floats(shape)?);
        Ok(Self { value, master, grad, exp_avg, exp_avg_sq })
    }
}

pub struct Linear<B: Backend> {
    pub weight: Parameter<B>,
    pub y: Buffer<B>,
    pub dx: Buffer<B>,
}

impl<B: Backend> Linear<B> {
    pub fn new(d: &mut Device<B>, inputs: usize, outputs: usize) -> Result<Self> {
        let weight = Parameter::new(d, &[outputs, inputs])?;
        Ok(Self { weight, y: d.activation(outputs)?, dx: d.activation(inputs)? })
    }

    /// y = x weight^T + residual
    pub fn forward(
        &mut self,
        d: &mut Device<B>,
        x: &Buffer<B>,
        residual: Option<&Buffer<B>>,
    ) -> Result<()> {
        let mut product = d.context.matmul().a(x).b(&self.weight.value).transpose_b(true);
        if let Some(residual) = residual {
            product = product.addend(residual);
        }
        product.out(&mut self.y).run_with(&mut d.workspace)
    }

    pub fn backward(&mut self, d: &mut Device<B>, x: &Buffer<B>, dy: &Buffer<B>) -> Result<()> {
        let Parameter { value, grad, .. } = &mut self.weight;
        d.context.matmul().a(dy).transpose_a(true).b(x).out(grad).run_with(&mut d.workspace)?;
        d.context.matmul().a(dy).b(&*value).out(&mut self.dx).run_with(&mut d.workspace)
    }
}

pub struct Norm<B: Backend> {
    pub gain: Parameter<B>,
    pub y: Buffer<B>,
    rstd: Buffer<B>,
}

impl<B: Backend> Norm<B> {
    pub fn new(d: &mut Device<B>) -> Result<Self> {
        let gain = Parameter::new(d, &[HIDDEN])?;
        Ok(Self { gain, y: d.activation(HIDDEN)?, rstd: d.floats(&[TOKENS])? })
    }

    pub fn forward(&mut self, d: &mut Device<B>, x: &Buffer<B>) -> Result<()> {
        let norm = d.context.rms_norm_forward().x(x).weight(&self.gain.value).eps(NORM_EPS);
        norm.y(&mut self.y).rstd(&mut self.rstd).run_with(&mut d.workspace)
    }

    /// Adds to `dx`, which holds the gradient that reached x by the residual path.
    pub fn backward(
        &mut self,
        d: &mut Device<B>,
        x: &Buffer<B>,
        dy: &Buffer<B>,
        dx: &mut Buffer<B>,
    ) -> Result<()> {
        let Parameter { value, grad, .. } = &mut self.gain;
        let norm = d.context.rms_norm_backward().dy(dy).x(x).weight(&*value).rstd(&self.rstd);
        norm.dx_overwriting_dsum(dx).dweight(grad).run_with(&mut d.workspace)
    }
}

/// RMSNorm and RoPE on each query and key, then causal attention with grouped heads.
pub struct Attention<B: Backend> {
    pub q_gain: Parameter<B>,
    pub k_gain: Parameter<B>,
    pub y: Buffer<B>,
    pub dqkv: Buffer<B>,
    q: Buffer<B>,
    k: Buffer<B>,
    lse: Buffer<B>,
}

const Q_SHAPE: &[usize] = &[BATCH, SEQ, HEADS, HEAD_DIM];
const K_SHAPE: &[usize] = &[BATCH, SEQ, KV_HEADS, HEAD_DIM];
const QKV_SHAPE: &[usize] = &[BATCH, SEQ, HEADS + 2 * KV_HEADS, HEAD_DIM];

/// The queries, keys and values, as strided views.
fn split<B: Backend>(qkv: &Buffer<B>) -> Result<[Tensor<'_, B>; 3]> {
    let heads = |first, count| qkv.view().reshape(QKV_SHAPE)?.narrow(2, first..first + count);
    Ok([heads(0, HEADS)?, heads(HEADS, KV_HEADS)?, heads(HEADS + KV_HEADS, KV_HEADS)?])
}

impl<B: Backend> Attention<B> {
    pub fn new(d: &mut Device<B>) -> Result<Self> {
        Ok(Self {
            q_gain: Parameter::new(d, &[HEAD_DIM])?,
            k_gain: Parameter::new(d, &[HEAD_DIM])?,
            y: d.activation(HEADS * HEAD_DIM)?,
            dqkv: d.activation(QKV_WIDTH)?,
            q: Buffer::zeros(&d.context, d.dtype, Q_SHAPE)?,
            k: Buffer::zeros(&d.context, d.dtype, K_SHAPE)?,
            lse: d.floats(&[BATCH, HEADS, SEQ])?,
        })
    }

    pub fn forward(&mut self, d: &mut Device<B>, qkv: &Buffer<B>) -> Result<()> {
        let [q, k, v] = split(qkv)?;
        let rope = d.context.qk_norm_rope_forward().q(q).k(k).cos(&d.cos).sin(&d.sin);
        let rope = rope.q_weight(&self.q_gain.value).k_weight(&self.k_gain.value).eps(NORM_EPS);
        rope.q_out(&mut self.q).k_out(&mut self.k).run_with(&mut d.workspace)?;

        let sdpa = d.context.sdpa_forward().q(&self.q).k(&self.k).v(v).causal(true);
        let sdpa = sdpa.y(self.y.view_mut().reshape(Q_SHAPE)?).lse(&mut self.lse);
        match d.forward_plan.get(|| sdpa.make_plan())? {
            Plan::Made(plan) => sdpa.plan(plan).run_with(&mut d.workspace),
            _ => sdpa.tiled(true).run_with(&mut d.workspace),
        }
    }

    pub fn backward(&mut self, d: &mut Device<B>, qkv: &Buffer<B>, dy: &Buffer<B>) -> Result<()> {
        let [q, k, v] = split(qkv)?;
        let (mut dq, dkv) = self.dqkv.view_mut().reshape(QKV_SHAPE)?.split_at(2, HEADS)?;
        let (mut dk, dv) = dkv.split_at(2, KV_HEADS)?;
        let (y, dy) = (self.y.view().reshape(Q_SHAPE)?, dy.view().reshape(Q_SHAPE)?);

        let sdpa = d.context.sdpa_backward().q(&self.q).k(&self.k).v(v).causal(true);
        let sdpa = sdpa.y(y).lse(&self.lse).dy(dy).dq(&mut dq).dk(&mut dk).dv(dv);
        match d.backward_plan.get(|| sdpa.make_plan())? {
            Plan::Made(plan) => sdpa.plan(plan).run_with(&mut d.workspace)?,
            _ => sdpa.tiled(true).run_with(&mut d.workspace)?,
        }

        let rope = d.context.qk_norm_rope_backward().q(q).k(k).cos(&d.cos).sin(&d.sin);
        let rope = rope.q_weight(&self.q_gain.value).k_weight(&self.k_gain.value).eps(NORM_EPS);
        let rope = rope.dq_weight(&mut self.q_gain.grad).dk_weight(&mut self.k_gain.grad);
        rope.dq_overwriting_dq_out(dq).dk_overwriting_dk_out(dk).run_with(&mut d.workspace)
    }
}
