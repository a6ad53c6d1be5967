//! The special functions on both sides of each change of method, in their tails and at their poles.

use cantus_runtime::op::Program;
use cantus_runtime::op::ScalarOp::{self, *};
use cantus_runtime::{DType, Op, Scalar};

use crate::sample::*;

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

/// An op, its order if it takes one, and arguments with their results.
type Points = (ScalarOp, Option<i64>, &'static [[f64; 2]]);

/// The finite results are mpmath's, at 60 digits or more.
const POINTS: &[Points] = &[
    (
        Lgamma,
        None,
        &[
            [1e-9, 20.723265836369194],
            [3.5, 1.2009736023470743],
            [-2.25, 0.5555015450206475],
            [1e9, 19723265827.503716],
            [0.0, INF],
            [-3.0, INF],
        ],
    ),
    (
        Polygamma,
        Some(0),
        &[
            [1e-9, -1000000000.5772156],
            [0.75, -1.0858608797864722],
            [9.5, 2.1977378764029494],
            [10.0, 2.251752589066721],
            [1e9, 20.723265836446412],
            [1e-120, -1e120],
            [0.9e12, 27.525660600270168],
            [1.1e12, 27.726331295732418],
            [-1e-9, 999999999.4227843],
            [-7.25, 5.189977214956288],
            [0.0, -INF],
            [-3.0, NAN],
            [INF, INF],
        ],
    ),
    (
        Polygamma,
        Some(1),
        &[
            [0.5, 4.934802200544679],
            [12.0, 0.08690187287176838],
            [1e-99, 1e198],
            [1e-101, 1e202],
            [0.9e12, 1.1111111111117283e-12],
            [1.1e12, 9.090909090913223e-13],
            [-40.75, 19.71496756495509],
            [0.0, INF],
            [INF, 0.0],
        ],
    ),
    (
        Polygamma,
        Some(6),
        &[
            [0.5, -92203.45792380303],
            [22.0, -1.2103491022162963e-6],
            [-2.5, -0.1383581075500352],
            [-0.125, 1509947597.1687837],
            [-1.0, -INF],
        ],
    ),
    (Polygamma, Some(170), &[[3.0, -1.8751993239525576e225], [2000.0, -2.9755144706167717e-257]]),
    (
        Erfcx,
        None,
        &[
            [-20.1, 5.758954262649785e175],
            [0.3, 0.7345993345676551],
            [24.9, 0.022639987776049506],
            [25.1, 0.02245987581758139],
            [1e9, 5.641895835477563e-10],
            [-INF, INF],
            [INF, 0.0],
        ],
    ),
    (
        Erfinv,
        None,
        &[
            [1e-200, 8.86226925452758e-201],
            [-0.3, -0.2724627147267543],
            [0.5, 0.4769362762044699],
            [0.51, 0.4881220505159588],
            [-0.99, -1.8213863677184494],
            [0.9999999999999999, 5.8635847487551676],
            [0.0, 0.0],
            [-1.0, -INF],
            [1.5, NAN],
        ],
    ),
    (
        Ndtri,
        None,
        &[
            [1e-320, -38.26912534303265],
            [1e-100, -21.273453560965326],
            [1e-9, -5.9978070150076865],
            [0.249, -0.6776399648779957],
            [0.4999, -0.00025066283008800747],
            [0.9, 1.2815515655446006],
            [0.0, -INF],
            [1.0, INF],
            [-0.5, NAN],
        ],
    ),
    (
        BesselIe,
        Some(0),
        &[
            [-3.0, 0.2430003541618254],
            [19.9, 0.0900085888643896],
            [20.0, 0.08978031188482602],
            [1e9, 1.2615662611677758e-5],
            [0.0, 1.0],
            [INF, 0.0],
        ],
    ),
    (
        BesselIe,
        Some(1),
        &[
            [1e-200, 5e-201],
            [-19.9, -0.0877171021317061],
            [-20.4, -0.08667762121453874],
            [20.5, 0.08647411349408725],
            [0.0, 0.0],
        ],
    ),
    (
        BesselIe,
        Some(-2),
        &[[-0.5, 0.01935205770966328], [19.9, 0.08119279970542416], [22.5, 0.07723438005190345]],
    ),
    (
        BesselIe,
        Some(-5),
        &[
            [-0.5, -4.987605521470164e-6],
            [32.0, 0.047648032165004156],
            [33.0, 0.047487928251913857],
        ],
    ),
];

/// Whether `op` is tested here, for want of a short reference that is accurate everywhere.
pub fn covers(op: ScalarOp) -> bool {
    POINTS.iter().any(|points| points.0 == op)
}

#[test]
fn special_functions_have_fourteen_digits() {
    for &(op, order, points) in POINTS {
        let column =
            |i: usize| points.iter().chain(&[[NAN; 2]]).map(move |point| Scalar::Float(point[i]));
        let x = Sample::packed(&[points.len() + 1], DType::F64, column(0));
        let program = Program::single(op, DType::F64, &[order.map(Scalar::Int)]).unwrap();
        let agree = |found: Scalar, expected: Scalar| {
            identical(found, expected)
                || (found.to::<f64>() / expected.to::<f64>() - 1.0).abs() <= 1e-14
        };
        let found = submit(Op::Map(program), &[&x.array]);
        assert_matches(&found, &Vec::from_iter(column(1)), agree, (op, order));
    }
}
