//! The transformer, and its optimizer step.

use stepfuse::{Backend, Buffer, Result};

use crate::layers::{Attention, Device, Linear, Norm, Parameter};
use crate::{HEADS, HEAD_DIM, HIDDEN, INTERMEDIATE, LAYERS, LEARNING_RATE, QKV_WIDTH, VOCAB};

struct Block<B: Backend> {
    attention_norm: Norm<B>,
    qkv: Linear<B>,
    attention: Attention<B>,
    out: Linear<B>,
    mlp_norm: Norm<B>,
    gate_up: Linear<B>,
    swiglu_y: Buffer<B>,
    dgate_up: Buffer<B>,
    down: Linear<B>,
}

impl<B: Backend> Block<B> {
    fn new(d: &mut Device<B>) -> Result<Self> {
        Ok(Self {
            attention_norm: Norm::new(d)?,
            qkv: Linear::new(d, HIDDEN, QKV_WIDTH)?,
            attention: Attention::new(d)?,
            out: Linear::new(d, HEADS * HEAD_DIM, HIDDEN)?,
            mlp_norm: Norm::new(d)?,
            gate_up: Linear::new(d, HIDDEN, 2 * INTERMEDIATE)?,
            swiglu_y: d.activation(INTERMEDIATE)?,
            dgate_up: d.activation(2 * INTERMEDIATE)?,
            down: Linear::new(d, INTERMEDIATE, HIDDEN)?,
        })
    }

    fn forward(&mut self, d: &mut Device<B>, x: &Buffer<B>) -> Result<&Buffer<B>> {
        self.attention_norm.forward(d, x)?;
        self.qkv.forward(d, &self.attention_norm.y, None)?;
        self.attention.forward(d, &self.qkv.y)?;
        self.out.forward(d, &self.attention.y, Some(x))?;

        self.mlp_norm.forward(d, &self.out.y)?;
        self.gate_up.forward(d, &self.mlp_norm.y, None)?;
        let swiglu = d.context.swiglu_forward().gate_up(&self.gate_up.y);
        swiglu.y(&mut self.swiglu_y).run_with(&mut d.workspace)?;
        self.down.forward(d, &self.swiglu_y, Some(&self.out.y))?;
        Ok(&self.down.y)
    }

    /// Turns `dx` from the gradient of the block's output into that of its input.
    fn backward(&mut self, d: &mut Device<B>, x: &Buffer<B>, dx: &mut Buffer<B>) -> Result<()> {
        self.down.backward(d, &self.swiglu_y, dx)?;
        let swiglu = d.context.swiglu_backward().gate_up(&self.gate_up.y).dy(&self.down.dx);
        swiglu.dgate_up(&mut self.dgate_up).run_with(&mut d.workspace)?;
        self.gate_up.backward(d, &self.mlp_norm.y, &self.dgate_up)?;
        self.mlp_norm.backward(d, &self.out.y, &self.gate_up.dx, dx)?;

        self.out.backward(d, &self.attention.y, dx)?;
        self.attention.backward(d, &self.qkv.y, &self.out.dx)?;
        self.qkv.backward(d, &self.attention_norm.y, &self.attention.dqkv)?;
        self.attention_norm.backward(d, x, &self.qkv.dx, dx)
    }

    fn parameters(&mut self) -> [&mut Parameter<B>; 8] {
        [
            &mut self.attention_norm.gain,
            &mut self.qkv.weight,
            &mut self.attention.q_gain,
            &mut self.attention.k_gain,
            &mut self.out.weight,
            &mut self.mlp_norm.gain,
            &mut self.gate_up.weight,
            &mut self.down.weight,
        ]
    }
}

pub struct Model<B: Backend> {
    /// And the output head, which is tied to it.
    embedding: Parameter<B>,
    blocks: Vec<Block<B>>,
    final_norm: Norm<B>,
    embedded: Buffer<B>,
    dnormed: Buffer<B>,
    /// The gradient of the residual stream.
    dx: Buffer<B>,
    sum_squares: Buffer<B>,
    clip_factor: Buffer<B>,
    pub loss: Buffer<B>,
    /// Of the gradients, before clipping.
    pub norm: Buffer<B>,
}

impl<B: Backend> Model<B> {
    pub fn new(d: &mut Device<B>) -> Result<Self> {
        Ok(Self {
            embedding: Parameter::new(d, &[VOCAB, HIDDEN])?,
            blocks: (0..LAYERS).map(|_| Block::new(d)).collect::<Result<_>>()?,
            final_norm: Norm::new(d)?,
            embedded: d.activation(HIDDEN)?,
            dnormed: d.activation(HIDDEN)?,
            dx: d.activation(HIDDEN)?,
            sum_squares: d.floats(&[])?,
            clip_factor: d.floats(&[])?,
            loss: d.floats(&[])?,
            norm: d.floats(&[])?,
        })
    }

    /// Writes the loss and every parameter's gradient.
    pub fn forward_and_backward(
        &mut self,
        d: &mut Device<B>,
        ids: &Buffer<B>,
        targets: &Buffer<B>,
    ) -> Result<()> {
        let Parameter { value: table, grad: dtable, .. } = &mut self.embedding;
        let embed = d.context.embedding_forward().ids(ids).weight(&*table);
        embed.y(&mut self.embedded).run_with(&mut d.workspace)?;
        let mut x = &self.embedded;
        for block in &mut self.blocks {
            x = block.forward(d, x)?;
        }
        self.final_norm.forward(d, x)?;

        // Given dx and dweight, the loss writes its gradients in the same pass.
        let head = d.context.linear_cross_entropy_forward().x(&self.final_norm.y).weight(&*table);
        let head = head.target(targets).loss(&mut self.loss);
        head.dx(&mut self.dnormed).dweight(&mut *dtable).run_with(&mut d.workspace)?;

        d.context.fill().out(&mut self.dx).run_with(&mut d.workspace)?; // with zeros
        self.final_norm.backward(d, x, &self.dnormed, &mut self.dx)?;
        let mut blocks = &mut self.blocks[..];
        while let [earlier @ .., block] = blocks {
            let x = earlier.last().map_or(&self.embedded, |previous| &previous.down.y);
            block.backward(d, x, &mut self.dx)?;
            blocks = earlier;
        }
        let embed = d.context.embedding_backward().ids(ids).dy(&self.dx);
        embed.dweight(dtable).accumulate(true).run_with(&mut d.workspace)
    }

    /// Clips the gradients to a norm of 1, and takes a step of AdamW. Only matrices decay.
    pub fn update(&mut self, d: &mut Device<B>, step: u64) -> Result<()> {
        let mut parameters = vec![&mut self.embedding];
        parameters.extend(self.blocks.iter_mut().flat_map(Block::parameters));
        parameters.push(&mut self.final_norm.gain);
        for (i, p) in parameters.iter().enumerate() {
            let sum = d.context.sum_squares().x(&p.grad).accumulate(i > 0);
            sum.out(&mut self.sum_squares).run_with(&mut d.workspace)?;
        }
        let clip = d.context.clip_factor().sum_squares(&self.sum_squares).max_norm(1.0);
        clip.norm(&mut self.norm).factor(&mut self.clip_factor).run_with(&mut d.workspace)?;
        for p in parameters {
            d.context
                .adamw()
                .weight_decay(if p.value.shape().len() == 2 { 0.1 } else { 0.0 })
                .param(&mut p.value)
                .master(&mut p.master)
                .grad(&p.grad)
                .grad_factor(&self.clip_factor)
                .exp_avg(&mut p.exp_avg)
                .exp_avg_sq(&mut p.exp_avg_sq)
                .lr(LEARNING_RATE)
                .step(step as f64)
                .run_with(&mut d.workspace)?;
        }
        Ok(())
    }
}
