//! Calls on the CPU: results, in-place forms, workspaces and errors.

use stepfuse::ops::loss::Reduction;
use stepfuse::{sys, Bf16, Context, Cpu, CudaOptions, ErrorKind, Result, F16};
use stepfuse::{Tensor, TensorMut, Workspace};

#[test]
fn keeps_the_defaults_of_fields_that_are_not_set() -> Result<()> {
    let mut loss = [f32::NAN];
    Context::cpu()?
        .cross_entropy_forward()
        .logits(Tensor::new(&[0.0f32; 21], &[3, 7])?)
        .target(Tensor::new(&[0i64, -100, 6], &[3])?)
        .reduction(Reduction::Sum)
        .loss(TensorMut::new(&mut loss, &[])?)
        .run()?;
    assert!((loss[0] - 2.0 * 7.0f32.ln()).abs() < 1e-5);
    Ok(())
}

#[test]
fn converts_to_both_16_bit_types() -> Result<()> {
    let (cpu, x) = (Context::cpu()?, Tensor::new(&[1.0f32, -2.0], &[2])?);
    let (mut bf16, mut f16) = ([Bf16(0); 2], [F16(0); 2]);
    cpu.copy()
        .x(x)
        .out(TensorMut::new(&mut bf16, &[2])?)
        .run()?;
    cpu.copy().x(x).out(TensorMut::new(&mut f16, &[2])?).run()?;
    assert_eq!(bf16.map(|value| value.0), [0x3f80, 0xc000]);
    assert_eq!(f16.map(|value| value.0), [0x3c00, 0xc000]);
    Ok(())
}

#[test]
fn a_scalar_is_whichever_of_a_number_and_a_tensor_came_last() -> Result<()> {
    let (cpu, three) = (Context::cpu()?, Tensor::new(&[3i32], &[])?);
    let mut data = [1.0f32];
    let mut view = TensorMut::new(&mut data, &[1])?;
    cpu.scale_add()
        .out_overwriting_x(&mut view)
        .alpha(2.0)
        .alpha(three)
        .run()?;
    cpu.scale_add()
        .out_overwriting_x(&mut view)
        .alpha(three)
        .alpha(5.0)
        .run()?;
    assert_eq!(data, [15.0]);
    Ok(())
}

#[test]
fn rotates_the_interleaved_heads_of_packed_qkv_in_place() -> Result<()> {
    let mut qkv: Vec<f32> = (1..=12).map(|value| value as f32).collect();
    let (q, kv) = TensorMut::new(&mut qkv, &[2, 3, 2])?.split_at(1, 1)?;
    Context::cpu()?
        .rope_forward()
        .q_out_overwriting_q(q)
        .k_out_overwriting_k(kv.narrow(1, 0..1)?)
        .cos(Tensor::new(&[0.0f32, -1.0], &[2, 1])?)
        .sin(Tensor::new(&[1.0f32, 0.0], &[2, 1])?)
        .run()?;
    assert_eq!(
        qkv,
        [-2, 1, -4, 3, 5, 6, -7, -8, -9, -10, 11, 12].map(|value| value as f32)
    );
    Ok(())
}

#[test]
fn an_int8_layer_is_close_to_the_exact_product() -> Result<()> {
    let cpu = Context::cpu()?;
    let (mut q, mut scale, mut balance) = ([0i8; 2 * 256], [0.0f32; 2], [0.0f32; 3]);
    cpu.int8_quantize()
        .x(Tensor::new(&[1.0f32, 2.0, 3.0, -4.0, 5.0, 60.0], &[2, 3])?)
        .q(TensorMut::new(&mut q, &[2, 256])?)
        .scale(TensorMut::new(&mut scale, &[2])?)
        .balance(TensorMut::new(&mut balance, &[3])?)
        .run()?;
    let mut y = [100.0f32; 2];
    cpu.int8_linear_forward()
        .q(Tensor::new(&q, &[2, 256])?)
        .scale(Tensor::new(&scale, &[2])?)
        .balance(Tensor::new(&balance, &[3])?)
        .weight(Tensor::new(&[3.0f32, 2.0, 1.0], &[1, 3])?)
        .y_overwriting_addend(TensorMut::new(&mut y, &[2, 1])?)
        .run()?;
    for (actual, exact) in y.into_iter().zip([10.0, 58.0]) {
        assert!((actual - 100.0 - exact).abs() < 0.02 * exact, "{y:?}");
    }
    Ok(())
}

#[test]
fn a_lora_layer_updates_only_its_adapted_outputs() -> Result<()> {
    let cpu = Context::cpu()?;
    let x = Tensor::new(&[1.0f32, 2.0], &[1, 2])?;
    let weight = Tensor::new(&[1.0f32, 0.0, 0.0, 1.0], &[2, 2])?;
    let a = Tensor::new(&[3.0f32, 4.0], &[1, 2])?;
    let b = Tensor::new(&[5.0f32], &[1, 1])?;
    let (mut y, mut projected) = ([100.0f32; 2], [0.0f32]);
    cpu.lora_linear_forward()
        .x(x)
        .weight(weight)
        .a(a)
        .b(b)
        .scaling(2.0)
        .second_start(1)
        .unadapted(1)
        .y_overwriting_addend(TensorMut::new(&mut y, &[1, 2])?)
        .projected(TensorMut::new(&mut projected, &[1, 1])?)
        .run()?;
    assert_eq!((y, projected), ([101.0, 212.0], [11.0]));

    let (mut dx, mut da, mut db) = ([0.0f32; 2], [0.0f32; 2], [0.0f32]);
    cpu.lora_linear_backward()
        .dy(Tensor::new(&[7.0f32, 1.0], &[1, 2])?)
        .x(x)
        .weight(weight)
        .a(a)
        .b(b)
        .projected(Tensor::new(&projected, &[1, 1])?)
        .scaling(2.0)
        .second_start(1)
        .unadapted(1)
        .dx(TensorMut::new(&mut dx, &[1, 2])?)
        .da(TensorMut::new(&mut da, &[1, 2])?)
        .db(TensorMut::new(&mut db, &[1, 1])?)
        .run()?;
    assert_eq!((dx, da, db), ([37.0, 41.0], [10.0, 20.0], [22.0]));
    Ok(())
}

#[test]
fn takes_the_least_workspace_and_no_less() -> Result<()> {
    let cpu = Context::cpu()?;
    let mut loss = [f32::NAN];
    let mut call = cpu
        .linear_cross_entropy_forward()
        .x(Tensor::new(&[1.0f32; 8], &[2, 4])?)
        .weight(Tensor::new(&[0.0f32; 28], &[7, 4])?)
        .target(Tensor::new(&[0i32, 6], &[2])?)
        .loss(TensorMut::new(&mut loss, &[])?);
    let least = call.workspace_size()?.least_bytes;
    let error = call.run_with(&mut Workspace::new(least - 1)?).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WorkspaceTooSmall);
    call.run_with(&mut Workspace::new(least)?)?;
    assert!((loss[0] - 7.0f32.ln()).abs() < 1e-5);
    Ok(())
}

#[test]
fn a_workspace_too_large_to_allocate_is_an_error() {
    let error = Workspace::new(usize::MAX).unwrap_err();
    assert!(error
        .to_string()
        .starts_with("cannot allocate a workspace of"));
}

#[test]
fn a_refused_call_has_the_librarys_message_and_writes_nothing() -> Result<()> {
    let (cpu, x) = (Context::cpu()?, Tensor::new(&[1.0f32; 4], &[2, 2])?);
    let mut data = [9.0f32; 4];
    let y = TensorMut::new(&mut data, &[4])?;
    let error = cpu
        .softmax_forward()
        .x(x)
        .y(y)
        .run_with(&mut Workspace::new(0)?)
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert_eq!(
        error.to_string(),
        "stepfuse_softmax_forward: y has shape [4], expected [2, 2]"
    );

    let y = TensorMut::new(&mut data, &[2, 2])?;
    let error = cpu
        .softmax_forward()
        .x(x.transpose(0, 1)?)
        .y(y)
        .run()
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_eq!(data, [9.0; 4]);
    Ok(())
}

#[test]
fn threads_share_a_context_and_inputs() -> Result<()> {
    let (cpu, x) = (Context::cpu()?, Tensor::new(&[1.0f32, 2.0], &[2, 1])?);
    let mut data = [0.0f32; 4];
    let (left, right) = TensorMut::new(&mut data, &[2, 2])?.split_at(1, 1)?;
    std::thread::scope(|scope| {
        for (out, alpha) in [(left, 10.0), (right, 100.0)] {
            let cpu = &cpu;
            scope.spawn(move || cpu.scale_add().x(x).alpha(alpha).out(out).run().unwrap());
        }
    });
    assert_eq!(data, [10.0, 100.0, 20.0, 200.0]);
    Ok(())
}

#[test]
fn a_gpu_that_cannot_be_used_is_an_error() {
    let mut options = CudaOptions::default();
    options.device = 4096;
    let error = Context::cuda_with(options).unwrap_err().to_string();
    assert!(error.starts_with("stepfuse_context_create: "), "{error}");
}

#[test]
fn the_crates_have_the_version_of_the_headers_and_the_library() -> Result<()> {
    let headers = [
        sys::STEPFUSE_VERSION_MAJOR,
        sys::STEPFUSE_VERSION_MINOR,
        sys::STEPFUSE_VERSION_PATCH,
    ];
    let headers = headers.map(|part| part.to_string()).join(".");
    assert_eq!(env!("CARGO_PKG_VERSION"), headers);
    assert_eq!(stepfuse::check_library()?.to_string(), headers);
    assert!(stepfuse::has_backend::<Cpu>()?);
    Ok(())
}
