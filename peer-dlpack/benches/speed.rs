//! Our moves beside raw driver calls and cudarc, on GPU 0: `cargo bench -p peer-dlpack`.
//!
//! Medians of blocking calls on random data. Each result is compared with its source.

use std::error::Error;
use std::fmt::Write as _;
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use cudarc::driver::CudaContext;
use peer_dlpack::cuda_safe::Context;
use peer_dlpack::{Device, Mover, Options, RouteChoice, Tensor};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const SIZES: [usize; 3] = [16 << 20, 256 << 20, 1 << 30];
const GPU: Device = Device::Cuda(0);

/// GB/s for one move. "Raw" is one `cuMemcpyAsync` of the same memory, and two when staged.
struct Row {
    name: &'static str,
    bytes: usize,
    ours: f64,
    raw: f64,
    cudarc: Option<f64>,
    /// The pinned one-way rate that bounds it.
    link: Option<f64>,
}

fn main() -> Outcome {
    let mover = Mover::new()?;
    let context = mover.context(0)?;
    println!(
        "{}, CUDA {}; median GB/s",
        context.device().name()?,
        mover.cuda()?.version()
    );
    println!(
        "{:<26}{:>6}{:>9}{:>9}{:>9}{:>9}{:>9}",
        "", "MiB", "ours", "raw", "cudarc", "/ raw", "/ link"
    );
    let mut json = Vec::new();
    for bytes in SIZES {
        for Row {
            name,
            bytes,
            ours,
            raw,
            cudarc,
            link,
        } in measure(&mover, context, bytes)?
        {
            let cell = |value: Option<f64>, digits| {
                value.map_or(String::new(), |value| format!("{value:.digits$}"))
            };
            let (peer, of_link) = (cell(cudarc, 1), cell(link.map(|link| ours / link), 2));
            println!(
                "{name:<26}{:>6}{ours:>9.1}{raw:>9.1}{peer:>9}{:>9.2}{of_link:>9}",
                bytes >> 20,
                ours / raw
            );
            let mut row =
                format!(r#"{{"move": "{name}", "bytes": {bytes}, "ours": {ours}, "raw": {raw}"#);
            for (key, value) in [("cudarc", cudarc), ("link", link)] {
                value.map_or(Ok(()), |value| write!(row, r#", "{key}": {value}"#))?;
            }
            json.push(row + "}");
        }
    }
    if let Some(folder) = std::env::var_os("OUT") {
        std::fs::write(
            std::path::Path::new(&folder).join("rust_speed.json"),
            format!("[\n{}\n]\n", json.join(",\n")),
        )?;
    }
    small_staged(&mover, context)
}

/// Prints the time of small staged moves, beside two raw copies and one wait.
fn small_staged(mover: &Mover, context: &Context) -> Outcome {
    println!(
        "\n{:<14}{:>9}{:>9}{:>9}",
        "staged, KiB", "ours, µs", "raw", "of raw"
    );
    let (plain, staged) = (Options::new(), Options::new().route(RouteChoice::Staged));
    let stream = context.create_stream()?;
    for bytes in [1, 8, 64, 256, 512, 1024, 2048, 4096].map(|kib| kib << 10) {
        let data = random_words(bytes);
        let src = mover.to(&Tensor::from_vec(data.clone()), GPU, &plain)?;
        let mut dst = mover.to(&Tensor::from_vec(vec![0_u64; data.len()]), GPU, &plain)?;
        mover.copy(&mut dst, &src, &staged)?;
        ensure_exact(&mover.to_vec(&dst)?, &data)?;
        let (cell, to) = (context.alloc_pinned::<u8>(bytes)?, dst.address());
        // SAFETY: the three are distinct and this long, and outlive the race.
        let mut raw = || unsafe {
            stream.copy_raw(cell.address(), src.address(), bytes)?;
            stream.copy_raw(to, cell.address(), bytes)?;
            Ok(stream.synchronize()?)
        };
        let mut ours = || Ok(mover.copy(&mut dst, &src, &staged)?);
        let rates = race(bytes, &mut ours, &mut [&mut raw])?;
        let [ours, raw] = [0, 1].map(|it| bytes as f64 / rates[it] / 1e3);
        println!(
            "{:<14}{ours:>9.1}{raw:>9.1}{:>9.2}",
            bytes >> 10,
            ours / raw
        );
    }
    Ok(())
}

fn random_words(bytes: usize) -> Vec<u64> {
    let seed = RandomState::new().hash_one(bytes);
    (0..bytes as u64 / 8)
        .map(|index| (index ^ seed).wrapping_mul(0x9e37_79b9_7f4a_7c15))
        .collect()
}

type Contender<'a> = &'a mut dyn FnMut() -> Outcome;

fn measure(mover: &Mover, context: &Context, bytes: usize) -> Outcome<Vec<Row>> {
    let data = random_words(bytes);
    let (plain, staged) = (Options::new(), Options::new().route(RouteChoice::Staged));
    let new_pinned = || {
        Outcome::Ok(Tensor::from_pinned(
            context.alloc_pinned::<u64>(data.len())?,
        )?)
    };
    let (pageable, mut pinned) = (Tensor::from_vec(data.clone()), new_pinned()?);
    mover.copy(&mut pinned, &pageable, &plain)?;
    let on_gpu = mover.to(&pageable, GPU, &plain)?;
    let (mut to_gpu, mut to_pinned) = (mover.to(&pageable, GPU, &plain)?, new_pinned()?);
    let mut to_pageable = Tensor::from_vec(vec![1_u64; data.len()]);
    let zeros = Tensor::from_vec(vec![0_u64; data.len()]);

    let stream = context.create_stream()?;
    let raw = |dst: &Tensor, src: &Tensor| {
        let (stream, dst, src) = (&stream, dst.address(), src.address());
        // SAFETY: the tensors are distinct, dense and this long, and outlive every race.
        move || Ok(unsafe { stream.copy_raw(dst, src, bytes) }.and_then(|()| stream.synchronize())?)
    };
    let (mut up, mut down) = (raw(&to_gpu, &pinned), raw(&to_pinned, &on_gpu));
    let (mut raw_up, mut raw_down) = (raw(&to_gpu, &pageable), raw(&to_pageable, &on_gpu));
    let (mut raw_local, mut bounce) = (raw(&to_gpu, &on_gpu), move || down().and_then(|()| up()));

    let peer = CudaContext::new(0)?.default_stream();
    let (mut peer_target, peer_source) = (
        peer.alloc_zeros::<u64>(data.len())?,
        peer.clone_htod(&data)?,
    );
    let mut peer_host = vec![1_u64; data.len()];
    let mut peer_up = || {
        Ok(peer
            .memcpy_htod(&data, &mut peer_target)
            .and_then(|()| peer.synchronize())?)
    };
    let mut peer_down = || {
        Ok(peer
            .memcpy_dtoh(&peer_source, &mut peer_host)
            .and_then(|()| peer.synchronize())?)
    };

    // The rates of our copy, then of the others.
    let against =
        |dst: &mut Tensor, src: &Tensor, options: &Options<'_>, others: &mut [Contender<'_>]| {
            mover.copy(dst, &zeros, &plain)?;
            mover.copy(dst, src, options)?;
            ensure_exact(&mover.to_vec(dst)?, &data)?;
            race(bytes, &mut || Ok(mover.copy(dst, src, options)?), others)
        };
    let row = |name, rates: &[f64], cudarc, link| Row {
        name,
        bytes,
        ours: rates[0],
        raw: rates[1],
        cudarc,
        link,
    };
    let through = against(
        &mut to_gpu,
        &on_gpu,
        &staged,
        &mut [&mut bounce, &mut up, &mut down],
    )?;
    let upload = against(
        &mut to_gpu,
        &pageable,
        &plain,
        &mut [&mut raw_up, &mut peer_up, &mut up],
    )?;
    let download = against(
        &mut to_pageable,
        &on_gpu,
        &plain,
        &mut [&mut raw_down, &mut peer_down, &mut down],
    )?;
    ensure_exact(&peer_host, &data)?;
    Ok(vec![
        row("staged", &through, None, Some(through[2].min(through[3]))),
        row("pageable to GPU", &upload, Some(upload[2]), Some(upload[3])),
        row(
            "GPU to pageable",
            &download,
            Some(download[2]),
            Some(download[3]),
        ),
        row(
            "pinned to GPU",
            &against(&mut to_gpu, &pinned, &plain, &mut [&mut up])?,
            None,
            None,
        ),
        row(
            "GPU to pinned",
            &against(&mut to_pinned, &on_gpu, &plain, &mut [&mut down])?,
            None,
            None,
        ),
        row(
            "within the GPU",
            &against(&mut to_gpu, &on_gpu, &plain, &mut [&mut raw_local])?,
            None,
            None,
        ),
    ])
}

/// Median GB/s, ours first. They take turns, so that a drift of the machine affects all alike.
fn race(bytes: usize, ours: Contender<'_>, others: &mut [Contender<'_>]) -> Outcome<Vec<f64>> {
    let rounds = ((512 << 20) / bytes).clamp(7, 501) | 1;
    let mut times = vec![Vec::new(); 1 + others.len()];
    for _ in 0..rounds {
        for (index, times) in times.iter_mut().enumerate() {
            let start = Instant::now();
            if index == 0 {
                ours()
            } else {
                others[index - 1]()
            }?;
            times.push(start.elapsed());
        }
    }
    times.iter_mut().for_each(|times| times.sort_unstable());
    Ok(times
        .iter()
        .map(|times| bytes as f64 / times[rounds / 2].as_secs_f64() / 1e9)
        .collect())
}

fn ensure_exact(arrived: &[u64], sent: &[u64]) -> Outcome {
    if arrived == sent {
        Ok(())
    } else {
        Err("a move gave wrong bytes".into())
    }
}
