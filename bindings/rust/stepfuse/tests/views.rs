//! No view reaches outside its slice, and no two exclusive views share an element.

use stepfuse::{Context, ErrorKind, Result, Tensor, TensorMut};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

fn read(tensor: Tensor) -> Vec<i32> {
    let mut values = vec![-1; tensor.shape().iter().product()];
    let out = TensorMut::new(&mut values, tensor.shape()).unwrap();
    Context::cpu()
        .unwrap()
        .copy()
        .x(tensor)
        .out(out)
        .run()
        .unwrap();
    values
}

/// The offset of each element, in row-major order, found one index at a time.
fn offsets(shape: &[usize], strides: &[usize]) -> Vec<i32> {
    shape
        .iter()
        .zip(strides)
        .fold(vec![0], |outer, (&size, &stride)| {
            let along = move |start| (0..size).map(move |index| start + (index * stride) as i32);
            outer.into_iter().flat_map(along).collect()
        })
}

/// Every rank-3 layout with sizes up to 3 and strides up to 4.
fn small_layouts() -> impl Iterator<Item = ([usize; 3], [usize; 3])> {
    let triples = |n: usize| (0..n * n * n).map(move |i| [i / n / n, i / n % n, i % n]);
    triples(4).flat_map(move |shape| triples(5).map(move |strides| (shape, strides)))
}

#[test]
fn a_shared_view_is_made_exactly_when_it_fits() {
    let data: Vec<i32> = (0..12).collect();
    for (shape, strides) in small_layouts() {
        let expected = offsets(&shape, &strides);
        let fits = expected.iter().all(|&offset| offset < 12);
        let actual = Tensor::strided(&data, &shape, &strides).ok().map(read);
        assert_eq!(actual, fits.then_some(expected), "{shape:?} {strides:?}");
    }
}

#[test]
fn the_parts_of_an_exclusive_view_hold_each_of_its_elements_once() {
    let mut made = 0;
    for (shape, strides) in small_layouts() {
        let mut data: Vec<i32> = (0..12).collect();
        let mut view = match TensorMut::strided(&mut data, &shape, &strides) {
            Ok(view) => view,
            Err(_) => continue,
        };
        made += 1;
        let mut expected = offsets(&shape, &strides);
        expected.sort_unstable();
        assert!(
            expected.windows(2).all(|pair| pair[0] < pair[1]),
            "{shape:?} {strides:?}"
        );
        for (dim, size) in shape.into_iter().enumerate() {
            for index in 0..=size {
                let (before, after) = view.view_mut().split_at(dim, index).unwrap();
                let mut actual = [read(before.view()), read(after.view())].concat();
                actual.sort_unstable();
                assert_eq!(
                    actual, expected,
                    "{shape:?} {strides:?} at {index} of {dim}"
                );
            }
        }
    }
    assert!(made > 1000);
}

#[test]
fn only_a_view_without_gaps_is_laid_out_anew() {
    let data: Vec<i32> = (0..32).collect();
    for (shape, strides) in small_layouts() {
        let expected = offsets(&shape, &strides);
        let dense = expected[..] == data[..expected.len()];
        let view = Tensor::strided(&data, &shape, &strides).unwrap();
        let len = [expected.len()];
        assert_eq!(view.reshape(&len).is_ok(), dense, "{shape:?} {strides:?}");
        assert_eq!(
            view.restride(&len, &[1]).is_ok(),
            dense,
            "{shape:?} {strides:?}"
        );
    }
}

#[test]
fn narrows_transposes_and_reshapes() -> Result<()> {
    let mut data = [0, 1, 2, 3, 4, 5];
    let view = Tensor::new(&data, &[6])?.reshape(&[2, 3])?;
    assert_eq!(read(view.narrow(1, 1..3)?.transpose(0, 1)?), [1, 4, 2, 5]);
    let view = TensorMut::new(&mut data, &[6])?.reshape(&[2, 3])?;
    assert_eq!(
        read(view.narrow(1, 1..3)?.transpose(0, 1)?.into()),
        [1, 4, 2, 5]
    );
    assert_eq!(read(Tensor::new(&[7], &[])?), [7]);
    Ok(())
}

#[test]
fn names_a_shape_that_does_not_suit_the_data() -> Result<()> {
    let invalid = ErrorKind::InvalidArgument;
    let mut data = [0.0f32; 6];
    let view = Tensor::new(&data, &[2, 3])?;
    assert_refused(
        Tensor::new(&data, &[2, 4]),
        invalid,
        "holds 8 elements, but there are 6",
    );
    assert_refused(
        view.reshape(&[5]),
        invalid,
        "holds 5 elements, but there are 6",
    );
    assert_refused(view.restride(&[2, 3], &[4, 1]), invalid, "spans 7 elements");
    assert_refused(view.restride(&[2, 3], &[1]), invalid, "expected 2 of them");
    assert_refused(
        view.narrow(1, 2..4),
        invalid,
        "2..4 is not within dimension 1",
    );
    assert_refused(view.narrow(2, 0..0), invalid, "has no dimension 2");
    assert_refused(view.transpose(2, 0), invalid, "has no dimension 2");
    let (start, end) = (2, 1);
    assert_refused(view.narrow(1, start..end), invalid, "2..1 is not within");
    assert_refused(TensorMut::new(&mut data, &[7]), invalid, "holds 7 elements");
    assert_refused(
        TensorMut::new(&mut data, &[6])?.split_at(0, 7),
        invalid,
        "0..7",
    );
    Ok(())
}

#[test]
fn names_a_limit_instead_of_overflowing() {
    let unsupported = ErrorKind::Unsupported;
    let (mut one, none) = ([0u8], [0u8; 0]);
    assert_refused(Tensor::new(&one, &[1; 9]), unsupported, "rank 9");
    // Each of these wraps round to a size that would fit.
    assert_refused(Tensor::new(&none, &[1 << 32, 1 << 32]), unsupported, "2^48");
    assert_refused(
        Tensor::new(&one, &[usize::MAX, usize::MAX]),
        unsupported,
        "2^48",
    );
    assert_refused(Tensor::strided(&one, &[3], &[1 << 63]), unsupported, "2^48");
    assert_refused(
        Tensor::strided(&one, &[(1 << 32) + 1], &[1 << 32]),
        unsupported,
        "2^48",
    );
    assert_refused(
        TensorMut::strided(&mut one, &[2], &[0]),
        unsupported,
        "overlap",
    );
}
