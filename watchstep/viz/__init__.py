"""Figures. One style, in Okabe and Ito's colour-blind-safe colours, with units on every axis."""

from watchstep.viz import explore
from watchstep.viz.curves import LiveCurves, training_curves
from watchstep.viz.gait import footprints, gait_diagram, patches_on_map
from watchstep.viz.ground import draw_tile, gallery
from watchstep.viz.movie import save_gif, save_mp4
from watchstep.viz.results import regression_line, score_plot, score_table
from watchstep.viz.robot import draw_robot, robot_report
from watchstep.viz.scene import draw_scene
from watchstep.viz.style import PREDICTED, STEP_COLOURS, figure_folder, method_palette, save, use_style
from watchstep.viz.suites import suite_plot
from watchstep.viz.view3d import View3D

__all__ = [
    "PREDICTED",
    "STEP_COLOURS",
    "LiveCurves",
    "View3D",
    "draw_robot",
    "draw_scene",
    "draw_tile",
    "explore",
    "figure_folder",
    "footprints",
    "gait_diagram",
    "gallery",
    "method_palette",
    "patches_on_map",
    "regression_line",
    "robot_report",
    "save",
    "save_gif",
    "save_mp4",
    "score_plot",
    "score_table",
    "suite_plot",
    "training_curves",
    "use_style",
]
