"""The works that the Methods can cite, by their in-text citations."""

REFERENCES = {
    "Chen and Guestrin 2016": "Chen T, Guestrin C (2016). XGBoost: a scalable tree boosting system. "
    "Proceedings of the 22nd ACM SIGKDD International Conference on Knowledge Discovery and Data "
    "Mining, 785–794.",
    "Bland and Altman 1986": "Bland JM, Altman DG (1986). Statistical methods for assessing agreement "
    "between two methods of clinical measurement. The Lancet 327(8476), 307–310.",
    "Cox 1972": "Cox DR (1972). Regression models and life-tables. Journal of the Royal Statistical "
    "Society, Series B 34(2), 187–220.",
    "Ilse et al. 2018": "Ilse M, Tomczak JM, Welling M (2018). Attention-based deep multiple instance "
    "learning. Proceedings of the 35th International Conference on Machine Learning, 2127–2136.",
    "Guo et al. 2017": "Guo C, Pleiss G, Sun Y, Weinberger KQ (2017). On calibration of modern "
    "neural networks. Proceedings of the 34th International Conference on Machine Learning, "
    "1321–1330.",
    "Ke et al. 2017": "Ke G, Meng Q, Finley T, et al. (2017). LightGBM: a highly efficient gradient "
    "boosting decision tree. Advances in Neural Information Processing Systems 30, 3146–3154.",
    "Macenko et al. 2009": "Macenko M, Niethammer M, Marron JS, et al. (2009). A method for "
    "normalizing histology slides for quantitative analysis. IEEE International Symposium on "
    "Biomedical Imaging, 1107–1110.",
    "Oquab et al. 2023": "Oquab M, Darcet T, Moutakanni T, et al. (2023). DINOv2: learning robust "
    "visual features without supervision. arXiv:2304.07193.",
    "Pedregosa et al. 2011": "Pedregosa F, Varoquaux G, Gramfort A, et al. (2011). Scikit-learn: "
    "machine learning in Python. Journal of Machine Learning Research 12, 2825–2830.",
    "Reinhard et al. 2001": "Reinhard E, Adhikhmin M, Gooch B, Shirley P (2001). Color transfer "
    "between images. IEEE Computer Graphics and Applications 21(5), 34–41.",
    "Rubin 1981": "Rubin DB (1981). The Bayesian bootstrap. The Annals of Statistics 9(1), 130–134.",
    "Uno et al. 2007": "Uno H, Cai T, Tian L, Wei LJ (2007). Evaluating prediction rules for t-year "
    "survivors with censored regression models. Journal of the American Statistical Association "
    "102(478), 527–537.",
    "Vickers and Elkin 2006": "Vickers AJ, Elkin EB (2006). Decision curve analysis: a novel method "
    "for evaluating prediction models. Medical Decision Making 26(6), 565–574.",
}


def find_references(text: str) -> list[str]:
    """Return the reference of each work that `text` cites, in alphabetical order."""
    return [reference for citation, reference in sorted(REFERENCES.items()) if citation in text]
