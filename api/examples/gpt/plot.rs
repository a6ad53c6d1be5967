//! Draws the loss curves as SVG.

use std::error::Error;

use plotters::prelude::*;

/// Each curve is a step and a loss for each point, in one list.
pub fn svg(steps: usize, training: &[f64], validation: &[f64]) -> Result<String, Box<dyn Error>> {
    let points = |curve: &[f64]| {
        let all = curve.chunks(2).map(|point| (point[0], point[1]));
        Vec::from_iter(all.filter(|(_, loss)| loss.is_finite()))
    };
    let curves = [
        ("training", points(training), RGBColor(0, 114, 178)),
        ("validation (a fixed sample)", points(validation), RGBColor(213, 94, 0)),
    ];
    let losses = || curves.iter().flat_map(|(_, points, _)| points).map(|&(_, loss)| loss);
    let low = losses().reduce(f64::min).unwrap_or(0.0) - 0.1;
    let high = losses().reduce(f64::max).unwrap_or(0.0) + 0.1;

    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (800, 480)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&canvas)
            .caption("Loss of a character-level GPT", ("sans-serif", 24))
            .margin(16)
            .margin_right(32)
            .x_label_area_size(48)
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..steps as f64, low..high)?;
        chart
            .configure_mesh()
            .x_desc("step")
            .y_desc("cross-entropy, nats per character")
            .x_labels(steps.min(10) + 1)
            .x_label_formatter(&|step| format!("{step:.0}"))
            .label_style(("sans-serif", 17))
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .draw()?;
        for (name, points, colour) in curves {
            let style = colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new(points, style).point_size(1))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .label_font(("sans-serif", 17))
            .background_style(WHITE)
            .border_style(BLACK.mix(0.3))
            .draw()?;
        canvas.present()?;
    }
    Ok(svg)
}
