//! Buffers, copies, streams and plans, on the CPU and on a GPU where there is one.

#![forbid(unsafe_code)]

use std::thread;

use stepfuse::ops::sdpa::SdpaForward;
use stepfuse::{
    Backend, Bf16, Buffer, Context, Cuda, DType, ErrorKind, Result, SdpaPlan, Tensor, TensorMut,
    Workspace,
};

fn gpu() -> Option<Context<Cuda>> {
    let required = std::env::var_os("STEPFUSE_REQUIRE_GPU").is_some();
    match Context::cuda(0) {
        Err(error) if required => panic!("{error}"),
        result => result.ok(),
    }
}

macro_rules! on_both_back_ends {
    ($($test:ident,)*) => {$(
        mod $test {
            #[test]
            fn cpu() -> stepfuse::Result<()> {
                super::$test(stepfuse::Context::cpu()?)
            }

            #[test]
            fn gpu_if_any() -> stepfuse::Result<()> {
                super::gpu().map_or(Ok(()), super::$test)
            }
        }
    )*};
}

on_both_back_ends! {
    copies_whole_buffers_and_parts,
    refuses_copies_that_do_not_fit,
    a_buffer_outlives_its_context_and_moves_between_streams_and_threads,
    attends_through_a_plan_that_is_dropped_in_flight,
}

fn copies_whole_buffers_and_parts<B: Backend>(context: Context<B>) -> Result<()> {
    let mut buffer = Buffer::zeros(&context, DType::I64, &[3, 2])?;
    assert_eq!((buffer.dtype(), buffer.shape()), (DType::I64, &[3, 2][..]));
    context.upload(&[1i64, 2], buffer.view_mut().narrow(0, 1..2)?)?;
    assert_eq!(buffer.to_vec::<i64>()?, [0, 0, 1, 2, 0, 0]);
    let rows = buffer.view().narrow(0, 1..3)?;
    assert_eq!(context.download::<i64>(rows)?, [1, 2, 0, 0]);

    let empty = Buffer::from_slice::<f32>(&context, &[], &[0, 5])?;
    assert_eq!(empty.to_vec::<f32>()?, []);
    Ok(())
}

fn refuses_copies_that_do_not_fit<B: Backend>(context: Context<B>) -> Result<()> {
    let mut buffer = Buffer::from_slice(&context, &[1.0f32; 4], &[2, 2])?;
    let messages = [
        context.upload(&[2.0f32; 5], buffer.view_mut()),
        context.upload(&[2i32; 4], buffer.view_mut()),
        context.upload(&[2.0f32; 2], buffer.view_mut().narrow(1, 0..1)?),
        buffer.to_vec::<Bf16>().map(drop),
    ]
    .map(|result| result.unwrap_err().to_string());
    assert_eq!(
        messages,
        [
            "upload: shape [2, 2] holds 4 elements, but there are 5",
            "upload: the view holds F32, not I32; `copy` converts on the device",
            "the view has shape [2, 1] and strides [2, 1], expected it dense",
            "download: the view holds F32, not Bf16; `copy` converts on the device",
        ]
    );
    let too_large = Buffer::zeros(&context, DType::I64, &[1 << 48]).unwrap_err();
    assert_eq!(too_large.kind(), ErrorKind::BackendFailure);
    assert_eq!(buffer.to_vec::<f32>()?, [1.0; 4]);
    Ok(())
}

fn double<B: Backend>(context: &Context<B>, buffer: &mut Buffer<B>, times: usize) -> Result<()> {
    let mut workspace = Workspace::allocate(context, 0)?;
    let mut call = context.scale_add().out_overwriting_x(buffer).alpha(2.0);
    (0..times).try_for_each(|_| call.run_with(&mut workspace))
}

fn a_buffer_outlives_its_context_and_moves_between_streams_and_threads<B: Backend>(
    context: Context<B>,
) -> Result<()> {
    let (first, second) = (context.on_new_stream()?, context.on_new_stream()?);
    let mut buffer = Buffer::from_slice(&first, &vec![1.0f32; 1 << 18], &[1 << 18])?;
    double(&first, &mut buffer, 10)?;
    drop((context, first));
    let worker = thread::spawn(move || -> Result<_> {
        buffer.move_to(&second)?;
        double(&second, &mut buffer, 10)?;
        Ok(buffer)
    });
    let values = worker.join().unwrap()?.to_vec::<f32>()?;
    assert!(values.iter().all(|&value| value == 1_048_576.0));
    Ok(())
}

fn attends_through_a_plan_that_is_dropped_in_flight<B: Backend>(context: Context<B>) -> Result<()> {
    // With equal scores, token i gets the mean of the values 0 to i.
    const SHAPE: [usize; 4] = [1, 64, 1, 64];
    let values: Vec<_> = (0..64 * 64)
        .map(|i| Bf16::from_f32((i / 64) as f32))
        .collect();
    let stream = context.on_new_stream()?;
    let qk = Buffer::zeros(&stream, DType::Bf16, &SHAPE)?;
    let v = Buffer::from_slice(&stream, &values, &SHAPE)?;
    let mut y = Buffer::zeros(&stream, DType::Bf16, &SHAPE)?;
    let mut lse = Buffer::zeros(&stream, DType::F32, &[1, 1, 64])?;

    let mut call: SdpaForward<B> = stream.sdpa_forward().q(&qk).k(&qk).v(&v).causal(true);
    call = call.y(&mut y).lse(&mut lse);
    let plan = match call.make_plan() {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            call = call.tiled(true);
            call.make_plan()?
        }
        result => result?,
    };
    let description = plan.description();
    assert!(description == "tiled" || description.starts_with("cuDNN"));
    let mut call = call.plan(&plan);
    let mut workspace = Workspace::allocate(&stream, call.workspace_size()?.preferred_bytes)?;
    call.run_with(&mut workspace)?;

    let other_case = call.causal(false).run_with(&mut workspace);
    assert_eq!(other_case.unwrap_err().field(), Some("plan"));
    drop(plan);
    for (i, value) in y.to_vec::<Bf16>()?.into_iter().enumerate() {
        let mean = (i / 64) as f32 / 2.0;
        assert!((value.to_f32() - mean).abs() <= mean / 128.0, "{i}");
    }
    Ok(())
}

#[test]
fn owners_may_cross_threads() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Context<Cuda>, Buffer<Cuda>, Workspace<Cuda>, SdpaPlan<Cuda>)>();
}

#[test]
fn bf16_rounds_as_the_library_does() -> Result<()> {
    // Every bfloat16, with low halves at and on both sides of a tie.
    let values: Vec<f32> = (0..=0xffff_u32)
        .flat_map(|high| [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| high << 16 | low))
        .map(f32::from_bits)
        .collect();
    let mut rounded = vec![Bf16::default(); values.len()];
    Context::cpu()?
        .copy()
        .x(Tensor::new(&values, &[values.len()])?)
        .out(TensorMut::new(&mut rounded, &[values.len()])?)
        .run()?;
    for (value, expected) in values.into_iter().zip(rounded) {
        let actual = Bf16::from_f32(value);
        if value.is_nan() {
            assert!(actual.to_f32().is_nan());
        } else {
            assert_eq!(actual.0, expected.0, "{value}");
        }
    }
    assert_eq!(Bf16::from_f32(-2.5).to_f32(), -2.5);
    Ok(())
}
